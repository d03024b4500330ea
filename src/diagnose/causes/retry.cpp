#include "diagnose/causes/retry.h"

#include <fmt/format.h>

#include <set>

namespace lockstep::diagnosis {
namespace {

using Hosts = RetryRow::Hosts;

constexpr std::string_view kSameLaunch = "the same launch will fail in the same way";
constexpr std::string_view kSameNetwork = "the network is set up in a way that cannot work";
constexpr std::string_view kLinkOrSettings = "a link may have failed, or the network may be set up wrongly";
constexpr std::string_view kBugOrGpu = "this is most often a bug, but a failing GPU gives it too";
constexpr std::string_view kHostMayDiffer = "another host may be set up differently";
constexpr std::string_view kNotSeen = "the cause was not seen";

constexpr auto kRetryRows = std::to_array<RetryRow>({
    {"a-caught-error-skips-a-step", Retry::unknown,
     "the ranks will part again only if the error comes again"},
    {"threads-share-a-group", Retry::unknown, "the order of the threads' calls changes from run to run"},
    {"a-collective-behind-a-file-check", Retry::unknown, "it depends on which files there are, and when"},
    {"one-rank-is-busy-for-too-long", Retry::unknown,
     "the rank may take as long again, or may have been held up"},
    {"one-rank-is-busy-for-too-long/gpu", Retry::unknown, kBugOrGpu, Hosts::suspect},
    {"a-rank-never-joins", Retry::unknown, "the rank may have been late, or may never have been started"},
    {"the-cause-is-elsewhere", Retry::unknown, kNotSeen},

    {"the-port-is-in-use", Retry::yes, "the port may be free by then"},
    {"the-launch-is-wrong/unknown", Retry::unknown, kNotSeen},
    {"the-software-does-not-fit/driver", Retry::no, "the driver is too old for this torch", Hosts::suspect},
    {"the-software-does-not-fit/fabric-manager", Retry::unknown, kHostMayDiffer, Hosts::suspect},
    {"the-software-does-not-fit", Retry::no, kSameLaunch},
    {"the-launch-is-wrong", Retry::no, kSameLaunch},
    {"ranks-have-the-wrong-gpus", Retry::no, kSameLaunch},

    {"a-host-was-lost/told", Retry::yes, "the scheduler lost a host, and the job itself was sound",
     Hosts::faulty},
    {"a-host-was-lost", Retry::yes, "a host stopped answering, and the job itself was sound", Hosts::suspect},
    {"a-faulty-gpu/error", Retry::yes, "a GPU failed", Hosts::faulty},
    {"a-faulty-gpu/hang", Retry::yes, "a GPU stopped working", Hosts::suspect},
    {"a-faulty-gpu", Retry::unknown, "a GPU may have failed", Hosts::suspect},
    {"a-gpu-kernel-failed/assert", Retry::no, "a kernel was given values that it refuses"},
    {"a-gpu-kernel-failed", Retry::unknown, kBugOrGpu, Hosts::suspect},
    {"the-ranks-cannot-reach-each-other/interface", Retry::no, kSameNetwork},
    {"the-ranks-cannot-reach-each-other/docker-bridge", Retry::no, kSameNetwork},
    {"the-ranks-cannot-reach-each-other/peer-access", Retry::no, kSameNetwork},
    {"the-ranks-cannot-reach-each-other/infiniband", Retry::yes, "a transfer between hosts failed",
     Hosts::suspect},
    {"the-ranks-cannot-reach-each-other/port-down", Retry::yes, "a link between hosts went down",
     Hosts::suspect},
    {"the-ranks-cannot-reach-each-other/all-came", Retry::yes,
     "all ranks made the call, so a link or a GPU failed"},
    {"the-ranks-cannot-reach-each-other/unknown", Retry::yes, "a link failed, and no rank was out of step"},
    {"the-ranks-cannot-reach-each-other", Retry::unknown, kLinkOrSettings},

    {"the-job-was-stopped-from-outside/pre-emption", Retry::yes, "the scheduler took the hosts away"},
    {"the-job-was-stopped-from-outside/hangup", Retry::yes, "the job was sound when its terminal closed"},
    {"the-job-was-stopped-from-outside/time-limit", Retry::unknown,
     "it helps only if the job resumes from a checkpoint"},
    {"the-job-was-stopped-from-outside", Retry::unknown, "someone stopped the job, perhaps on purpose"},
    {"a-limit-of-the-host-was-reached/disk", Retry::unknown, "it helps only once the disk has room",
     Hosts::suspect},
    {"a-limit-of-the-host-was-reached", Retry::no, "the job will reach the same limit"},
    {"a-rank-ran-out-of-memory/gpu-held-by-others", Retry::yes, "other processes held the GPU's memory",
     Hosts::suspect},
    {"a-rank-was-killed-by-a-signal/accelerator", Retry::no, "the program has a bug"},
    {"a-rank-was-killed-by-a-signal", Retry::unknown,
     "nothing shows whether the job or the host caused the signal", Hosts::suspect},
    {"a-gradient-was-ready-twice", Retry::no, "the program has a bug"},
    {"gathering-none", Retry::no, "the program has a bug"},
    {"a-model-prepared-twice", Retry::no, "the program has a bug"},
    {"fsdp-finds-no-layer-to-wrap", Retry::no, "the program has a bug"},
    {"parameters-unused-on-some-ranks", Retry::no, "the program has a bug"},

    {"a-nan-reached-the-weights", Retry::unknown, "the data, the rounding or a GPU may have made the NaN",
     Hosts::suspect},
    {"weights-were-changed-on-some-ranks/one-weight", Retry::unknown, "a host's memory may have failed",
     Hosts::suspect},
    {"replicas-drift-apart", Retry::unknown, kNotSeen, Hosts::suspect},
});

// The same server or disk is behind all ranks, so that such an error can strike them all and be gone later.
bool is_from_outside(const Exception& error) {
  return error.facts.tells_of_timeout || error.type == "OSError" ||
         mentions(error.type, "connection timeout httperror urlerror gaierror");
}

RetryRow by_verdict(const FaultQuery& query, const Finding& finding) {
  using enum Verdict;
  const Match raised = query.error();
  if (is_among(finding.verdict, {error, rank_failed}) && raised) {
    if (query.is_mistake_in_code()) return {{}, Retry::no, "the program has a bug"};
    if (is_from_outside(*raised.side->exception))
      return {{}, Retry::unknown, "the error came from outside the program, and may pass"};
  }
  switch (finding.verdict) {
    case missing:
      if (!query.job.coverage().is_whole && finding.rule == "the-ranks-are-out-of-step/calls")
        return {{}, Retry::unknown, kNotSeen};
      [[fallthrough]];
    case mismatch:
    case deadlock:
      return {{}, Retry::no, "the program puts its ranks out of step, and will do so again"};
    case error:
      if (query.is_error_of_one()) return {{}, Retry::unknown, "only one rank is seen to have failed"};
      return {{}, Retry::no, "every rank failed in the same way, and will do so again"};
    case rank_failed:
      return {{}, Retry::unknown, "only some ranks failed, and nothing shows whether they will again"};
    case setup:
      return {{}, Retry::no, kSameLaunch};
    case infrastructure:
      return {{}, Retry::yes, "the job itself was sound"};
    default:
      if (query.fault.training) return {{}, Retry::no, "the program will train in the same wrong way"};
      return {{}, Retry::unknown, "nothing proves why the ranks waited"};
  }
}

std::vector<std::string> hosts_at_fault(const Job& job, const Fault& fault) {
  std::set<std::string> hosts;
  if (fault.event != nullptr) hosts.insert(fault.event->host);
  for (const SilentHost* host : fault.silent_hosts) hosts.insert(host->name);
  for (const PortDown& port : ports_behind(job, fault)) hosts.insert(port.host);
  for (const int culprit : fault.culprits()) {
    if (const Rank* rank = job.rank(culprit)) hosts.insert(rank->host);
  }
  hosts.erase("");
  // Hosts seldom fail together, so then they have something in common that does.
  constexpr std::size_t kMostHosts = 2;
  return hosts.size() > kMostHosts ? std::vector<std::string>() : std::vector(hosts.begin(), hosts.end());
}

}  // namespace

std::span<const RetryRow> retry_rows() {
  return kRetryRows;
}

void judge_retry(const Job& job, const Fault& fault, Finding& finding) {
  const auto* found = std::ranges::find(kRetryRows, finding.rule, &RetryRow::id);
  if (found == kRetryRows.end()) found = std::ranges::find(kRetryRows, finding.cause, &RetryRow::id);
  const RetryRow row = found != kRetryRows.end() ? *found : by_verdict(FaultQuery(job, fault), finding);
  finding.retry = row.retry;
  finding.retry_reason = row.reason;
  if (finding.last_good_step)
    finding.retry_reason += fmt::format("; resume from step {} or earlier", *finding.last_good_step);
  if (row.hosts == Hosts::nothing) return;
  (row.hosts == Hosts::faulty ? finding.exclude_hosts : finding.suspect_hosts) = hosts_at_fault(job, fault);
}

}  // namespace lockstep::diagnosis
