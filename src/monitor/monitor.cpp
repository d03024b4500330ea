#include "monitor/monitor.h"

#include <fmt/chrono.h>

#include <algorithm>

#include "os/clock.h"

namespace lockstep::monitor {
namespace {

using namespace std::chrono_literals;
using Seat = Observer::Seat;

constexpr Duration kTick = 100ms;
constexpr Duration kQuiet = 500ms;
// Enough to notice any fault. Only its explanation needs the whole history.
constexpr std::size_t kGlanceDepth = 256;

bool is_single_host(int world_size) {
  if (const std::string local = variable("LOCAL_WORLD_SIZE"); !local.empty())
    return local == std::to_string(world_size);
  const std::string address = variable("MASTER_ADDR");
  return address == "localhost" || address == "::1" || address.starts_with("127.");
}

// Whether some rank waits, or is ahead of another. If not, their stacks are of no interest.
bool has_open_calls(const Snapshot& snapshot) {
  std::map<StreamId, std::pair<std::uint64_t, std::size_t>> calls_and_holders;
  for (const Rank& rank : snapshot.ranks) {
    if (rank.fate.process_gone && rank.fate.kind != Fate::Kind::finished) return true;
    if (std::ranges::any_of(rank.threads, [](const Thread& thread) { return thread.wait.has_value(); }))
      return true;
    if (!rank.calls.empty() && rank.calls.back().in_backward && snapshot.now - rank.calls.back().time > 2s)
      return true;
    for (const auto& [stream, progress] : rank.progress) {
      auto& [calls, holders] = calls_and_holders.try_emplace(stream, progress.calls, 0).first->second;
      if (calls != progress.calls) return true;
      ++holders;
    }
  }
  return std::ranges::any_of(calls_and_holders, [&](const auto& entry) {
    return entry.second.first > 0 &&
           entry.second.second <
               std::min(snapshot.streams[entry.first].members.size(), snapshot.ranks.size());
  });
}

std::string time_of_day() {
  return fmt::format("{:%H:%M:%S}", fmt::localtime(std::time(nullptr)));
}

}  // namespace

Monitor::Monitor(board::Board& board, int starter)
    : board_(board),
      settings_(settings_from_environment(complaints_)),
      voice_(starter),
      files_(settings_, board.roster().job_name.data()),
      single_host_(is_single_host(board.world_size())),
      observer_(board, single_host_) {
  board.roster().stall_warning = settings_.stall_warning.count();
  // A job has a lobby and then a board, and should hear this once.
  if (board.path().find("-lobby-") != std::string::npos) return;
  for (const std::string& complaint : complaints_) voice_.say("warning: " + complaint + "; it is ignored");
  try {
    if (variable("LOCKSTEP_RUN").empty()) check_report_paths(settings_);
  } catch (const std::runtime_error& error) {
    voice_.say(fmt::format("warning: {}; a report would be saved in the temporary folder", error.what()));
  }
}

// A job that keeps calling costs nothing. One that has paused or been disturbed is looked at often at
// first, and then less and less.
bool Monitor::is_look_due() const {
  const Duration now = os::now();
  std::optional<Duration> youngest;
  const auto consider = [&](Duration since) {
    youngest = std::min(youngest.value_or(Duration::max()), now - since);
  };
  for (const auto& [rank, seat] : observer_.seats()) {
    if (seat.troubled || seat.disputes > 0) {
      if (now - seat.changed_at < 2s) return true;
      consider(seat.changed_at);
    }
    if (seat.is_present() && (now - seat.called_at >= kQuiet || stall_))
      consider(std::max(seat.called_at, seat.changed_at));
    if (!seat.is_present() && youngest) consider(seat.changed_at);
  }
  const Duration threshold =
      std::min(settings_.stall_warning, settings_.stall_limit.value_or(Duration::max()));
  const Duration longest = std::clamp<Duration>(threshold / 16, 250ms, 1s);
  return youngest && now - looked_at_ >= std::clamp<Duration>(*youngest / 8, 200ms, longest);
}

bool Monitor::have_all_left() const {
  const auto& seats = observer_.seats();
  Duration last{};
  for (const auto& [rank, seat] : seats) {
    if (seat.is_present()) return false;
    last = std::max(last, seat.changed_at);
  }
  // A rank can end before a slower one has sat down.
  return !single_host_ || std::ssize(seats) == board_.world_size() || os::now() - last > 2s;
}

void Monitor::look(bool last) {
  Patience patience{.for_stall =
                        std::min(settings_.stall_warning, settings_.stall_limit.value_or(Duration::max()))};
  if (last) patience.for_members = patience.for_echoes = {};
  const auto judge = [&](Snapshot snapshot) {
    snapshot.interrupted = interrupted_at_ && snapshot.now - *interrupted_at_ < 60s;
    return diagnose(snapshot, patience);
  };
  const auto& seats = observer_.seats();
  const bool disputed =
      std::ranges::any_of(seats, [](const auto& entry) { return entry.second.disputes > 0; });
  const std::size_t depth = disputed ? board::kRecords : kGlanceDepth;

  Snapshot glance = observer_.snapshot(depth);
  const bool asks = disputed || has_open_calls(glance);
  if (asks) {
    observer_.ask_for_stacks();
    glance = observer_.snapshot(depth);
  }
  looked_at_ = os::now();
  std::optional<Diagnosis> found = judge(std::move(glance));
  const bool past_limit = found && settings_.stall_limit && found->stalled_for >= *settings_.stall_limit;
  if (found && found->finding.warning && !past_limit && stall_ && stall_->key == found->stall_key) return;
  if (found) {
    if (!asks) observer_.ask_for_stacks();
    found = judge(observer_.full_snapshot());
  }

  if (!found) {
    // A rank that fails to answer once has not thereby recovered.
    const auto has_called = [&](const auto& entry) { return entry.second.called_at > stall_->noticed_at; };
    if (stall_ && std::ranges::any_of(seats, has_called)) end_stall();
  } else if (found->finding.warning && !(past_limit && settings_.ends_job)) {
    warn_of_stall(std::move(*found));
  } else {
    if (std::exchange(found->finding.warning, false))
      found->finding.notes.emplace_back("that is past --stall-limit, so the job is ended");
    report(*found);
  }
}

void Monitor::warn_of_stall(Diagnosis diagnosis) {
  if (stall_ && stall_->key == diagnosis.stall_key) return;
  if (stall_) end_stall();
  const bool is_new = announced_stalls_.insert(diagnosis.stall_key).second;
  stall_ = {diagnosis.stall_key, os::now() - diagnosis.stalled_for, os::now(), is_new};
  diagnosis.finding.notes.push_back(
      fmt::format("as of {}; the job goes on{}", time_of_day(),
                  settings_.stall_limit && settings_.ends_job
                      ? ", until the wait has lasted " + name_duration(*settings_.stall_limit)
                      : ", and only --stall-limit would end it"));
  // Saved each time, for a scheduler may kill the job without notice.
  const std::string where = files_.save(diagnosis.finding);
  if (is_new) voice_.announce(diagnosis.finding, where + " until the job resumes", false);
}

void Monitor::end_stall() {
  files_.remove();
  if (stall_->announced) {
    voice_.retract();
    voice_.say(fmt::format("the job resumed at {}, after about {} in {}", time_of_day(),
                           name_duration(os::now() - stall_->since), stall_->key));
  }
  stall_.reset();
}

void Monitor::report(const Diagnosis& diagnosis) {
  const Finding& finding = diagnosis.finding;
  voice_.announce(finding, files_.save(finding), is_out_of_step(finding.verdict) && settings_.ends_job);
  board_.set(board::Roster::kReported);
  stall_.reset();
  has_reported_ = true;
  may_retract_ = !diagnosis.calls_disagree;
  if (settings_.ends_job) ending_.emplace(diagnosis, settings_, observer_, voice_);
}

void Monitor::conclude() {
  if (!has_reported_) look(true);
  const Snapshot snapshot = observer_.snapshot(0);
  const bool all_succeeded = std::ranges::all_of(snapshot.ranks, [](const Rank& rank) {
    return rank.fate.kind == Fate::Kind::finished && rank.fate.status == 0;
  });
  if (!all_succeeded) return;
  if (stall_) end_stall();
  // A queued call is dropped without a word when its process exits, so there success proves nothing.
  const bool calls_fail_loudly = std::ranges::none_of(snapshot.streams, &Stream::queued);
  if (has_reported_ && may_retract_ && calls_fail_loudly && !(ending_ && ending_->has_intervened())) {
    files_.remove();
    voice_.retract();
    voice_.say("every rank went on to finish without an error, so the report above is withdrawn");
  }
}

void Monitor::hand_over_stderr() {
  const auto& seats = observer_.seats();
  const auto live = std::ranges::find_if(seats, [](const auto& entry) { return entry.second.is_present(); });
  for (const auto& [rank, seat] : seats) {
    if (seat.process.end() && !seat.troubled && live != seats.end())
      voice_.let_go_of(seat.process.pid(), live->second.process.pid());
  }
}

void Monitor::run(bool (*told_to_stop)()) {
  std::optional<Duration> stop_at;
  for (observer_.update(); !have_all_left(); observer_.update()) {
    if (told_to_stop() && !stop_at) {
      // A scheduler signals every process of the job; stay to see the ranks out.
      stop_at = os::now() + 3s;
      interrupted_at_ = os::now();
    }
    if ((stop_at && os::now() > *stop_at) || board_.has(board::Roster::kStoodDown)) return;
    if (voice_.heard_interruption()) interrupted_at_ = os::now();
    if (ending_) ending_->advance();
    if (!has_reported_ && is_look_due()) look(false);
    hand_over_stderr();
    const auto& seats = observer_.seats();
    if (std::ranges::any_of(seats, [](const auto& entry) { return entry.second.is_present(); }) ||
        !have_all_left())
      observer_.wait(kTick);
  }
  if (voice_.heard_interruption() || told_to_stop()) interrupted_at_ = os::now();
  conclude();
  board_.set(board::Roster::kStoodDown);
  board_.remove_file();
}

}  // namespace lockstep::monitor
