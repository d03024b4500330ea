#include "monitor/ending.h"

#include <fmt/format.h>

#include <algorithm>
#include <csignal>

#include "os/clock.h"

namespace lockstep::monitor {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kSurveyDepth = 512;

// Once the report is out, a held call throws, and so does every later call on its stream.
void write_off_held_calls(Snapshot& snapshot) {
  for (Rank& rank : snapshot.ranks) {
    for (const Call& call : rank.calls) {
      if (call.state == CallState::held)
        rank.progress[call.stream] = {.calls = call.sequence - 1, .closed_at = call.time};
    }
  }
}

}  // namespace

Ending::Ending(const Diagnosis& diagnosis, const Settings& settings, Observer& observer, Voice& voice)
    : settings_(settings),
      observer_(observer),
      voice_(voice),
      began_at_(os::now()),
      next_survey_at_(began_at_),
      leaves_ranks_alone_(diagnosis.release.has_value()) {
  if (settings.stall_limit) deadline_ = began_at_ + *settings.stall_limit;
  // A script may swallow our exception. It gets as long to save its work as after a SIGTERM.
  if (diagnosis.calls_disagree) deadline_ = began_at_ + settings.grace;
  if (diagnosis.stalled_for > Duration{}) deadline_ = began_at_;
  if (!diagnosis.release) return;

  for (const int number : diagnosis.release->ranks) {
    board::Slab& slab = *observer.seats().at(number).slab;
    slab.release.store(diagnosis.release->key);
    board::send_request(slab);
    released_ = true;
  }
}

Ending::Survey Ending::survey() {
  observer_.ask_for_stacks();
  Snapshot snapshot = observer_.snapshot(kSurveyDepth);
  write_off_held_calls(snapshot);
  const Ranks trapped = trapped_ranks(snapshot);
  Survey survey;
  for (const Rank& rank : snapshot.ranks) {
    if (rank.fate.process_gone) continue;
    const bool is_slow_to_exit =
        rank.fate.kind != Fate::Kind::running && snapshot.now - rank.fate.time > settings_.grace;
    if (std::ranges::binary_search(trapped, rank.rank)) {
      survey.any_stuck = true;
    } else if (!rank.tearing_down && !is_slow_to_exit) {
      survey.working.push_back(rank.rank);
    }
  }
  return survey;
}

void Ending::signal_all(int signal) {
  for (const auto& [rank, seat] : observer_.seats()) {
    if (seat.is_present()) seat.process.send(signal);
  }
}

void Ending::advance() {
  const Duration now = os::now();
  if (terminated_at_) {
    if (now - *terminated_at_ >= settings_.grace) signal_all(SIGKILL);
    return;
  }
  // Ending one rank makes a launcher end them all, so wait until none has anything left to do.
  if (!leaves_ranks_alone_ && now >= next_survey_at_) {
    const Survey found = survey();
    surveys_with_all_stuck_ = found.any_stuck && found.working.empty() ? surveys_with_all_stuck_ + 1 : 0;
    next_survey_at_ = now + std::clamp<Duration>((now - began_at_) / 8, 250ms, 2s);
    if (found.any_stuck && !found.working.empty() && !deadline_ && now - began_at_ > 3s &&
        !std::exchange(has_explained_delay_, true)) {
      voice_.say(fmt::format("{} may be saving work, so the job is ended only after that",
                             name_ranks(found.working)));
    }
  }
  if (surveys_with_all_stuck_ >= 2 || (deadline_ && now >= *deadline_)) {
    signal_all(SIGTERM);
    terminated_at_ = now;
  }
}

}  // namespace lockstep::monitor
