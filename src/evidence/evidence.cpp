#include "evidence/evidence.h"

#include <fmt/format.h>

#include <algorithm>

#include "evidence/attempt_reader.h"
#include "evidence/attempts.h"
#include "evidence/dumps.h"
#include "evidence/log_reader.h"

namespace lockstep::evidence {
namespace {

constexpr std::size_t kLongestInNote = 160;

// Nothing else went wrong, or something did soon after.
bool may_have_mattered(const Event& outlived, const Attempt& attempt) {
  constexpr std::uint64_t kSoon = 200;
  const auto first = std::ranges::find_if(attempt, &Event::tells_of_trouble);
  return first == attempt.end() || ((*first)->file == outlived.file && (*first)->line > outlived.line &&
                                    (*first)->line - outlived.line < kSoon);
}

void add_attempt(const Logs& logs, const Attempt& attempt, bool is_last, SnapshotBuilder& builder) {
  Snapshot& snapshot = builder.snapshot();
  for (const Event* event : attempt) {
    if (const Size* size = event->as<Size>())
      snapshot.job.world_size = std::max(snapshot.job.world_size, size->world);
  }
  AttemptReader reader(logs, attempt, builder);
  add_fates(reader);
  add_calls(reader);
  add_absences(reader);
  for (std::string& assumption : reader.roll_call().assumptions())
    snapshot.caveats.push_back(std::move(assumption));
  const auto has_exit_by = [&](Exit::By by) {
    return std::ranges::any_of(
        attempt, [&](const Event* event) { return event->as<Exit>() && event->as<Exit>()->by == by; });
  };
  if (is_last && has_exit_by(Exit::By::first_notice) && !has_exit_by(Exit::By::table) &&
      !has_exit_by(Exit::By::outer_wrapper))
    snapshot.caveats.emplace_back(
        "torchrun's closing table is absent: the log is cut, or the job restarted and went on");
  if (std::ranges::any_of(logs.files, &Logs::File::lost_store) && !has_failed(attempt)) {
    snapshot.caveats.emplace_back(
        "some ranks lost the job's store, so the process that served it had ended. That happens at a normal "
        "end "
        "too; if this was none, the cause is in the log of rank 0's host");
  }
  const auto ominous =
      std::ranges::find_if(logs.files, [](const auto& file) { return file.ominous_line.has_value(); });
  if (ominous != logs.files.end() && !has_failed(attempt) && !ominous->lost_store) {
    snapshot.caveats.push_back(
        fmt::format("{}:{}, near its end, may tell of a failure in words that Lockstep does not know",
                    ominous->name, ominous->ominous_line.value_or(0)));
  }
  const auto outlived = std::ranges::find_if(logs.files, [&](const Logs::File& file) {
    return (is_last || !has_failed(attempt)) && file.outlived && may_have_mattered(*file.outlived, attempt);
  });
  if (outlived != logs.files.end() && outlived->outlived) {
    const Event& event = *outlived->outlived;
    snapshot.caveats.push_back(fmt::format("the job seems to have gone on after this, at {}:{}: {}",
                                           outlived->name, event.line, event.text.substr(0, kLongestInNote)));
  }
  if (std::ranges::any_of(logs.files, &Logs::File::hides_repeats)) {
    snapshot.caveats.emplace_back(
        "Ray printed one line for several ranks, whose own may differ. RAY_DEDUP_LOGS=0 shows them all");
  }
}

}  // namespace

struct Evidence::State {
  Logs logs;
  StackTable stacks{logs.code};
  Dumps dumps;
};

Evidence::Evidence() : state_(std::make_unique<State>()) {}

Evidence::~Evidence() = default;

void Evidence::add(Input& input) {
  if (input.kind() == Input::Kind::log) {
    read_log(input, state_->logs, state_->stacks);
  } else {
    state_->dumps.add(input);
  }
}

std::vector<Snapshot> Evidence::snapshots() && {
  constexpr std::size_t kMostAttempts = 100;
  std::vector<Attempt> attempts = attempts_in(state_->logs);
  const bool has_recovered = !has_failed(attempts.back());
  Attempt last = attempts.back();
  std::erase_if(attempts, [](const Attempt& attempt) { return !has_failed(attempt); });
  const std::size_t failures = attempts.size();
  if (attempts.empty()) attempts.push_back(std::move(last));
  if (failures > kMostAttempts) attempts.erase(attempts.begin() + 1, attempts.end() - (kMostAttempts - 1));

  std::vector<Snapshot> snapshots;
  for (const Attempt& attempt : attempts) {
    SnapshotBuilder builder;
    // Each attempt's dumps overwrite those of the one before.
    if (&attempt == &attempts.back()) std::move(state_->dumps).move_into(builder);
    add_attempt(state_->logs, attempt, &attempt == &attempts.back() && !has_recovered, builder);
    snapshots.push_back(std::move(builder).finish());
  }
  std::vector<std::string>& caveats = snapshots.back().caveats;
  if (failures > 0 && has_recovered)
    caveats.emplace_back("the job was started again, and shows no failure since");
  if (failures > kMostAttempts) {
    caveats.push_back(fmt::format("of {} failed attempts, only the first and the last {} are shown", failures,
                                  kMostAttempts - 1));
  }
  return snapshots;
}

}  // namespace lockstep::evidence
