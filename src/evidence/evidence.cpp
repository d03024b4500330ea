#include "evidence/evidence.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "evidence/attempts/attempt_reader.h"
#include "evidence/attempts/attempts.h"
#include "evidence/dumps/dumps.h"
#include "evidence/logs/log_reader.h"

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

std::string name_size(std::uint64_t bytes) {
  return fmt::format("{:.1f} MB", static_cast<double>(bytes) / 1e6);
}

void note_coverage(const Logs& logs, bool has_answer, std::vector<std::string>& caveats) {
  Survey all;
  for (const Logs::File& file : logs.files) {
    all.lines += file.survey.lines;
    all.bytes += file.survey.bytes;
    all.skimmed_bytes += file.survey.skimmed_bytes;
  }
  if (!has_answer && !logs.files.empty()) {
    caveats.push_back(fmt::format("that is no proof of health, only that no known failure shows in {} of {}",
                                  counted(static_cast<std::int64_t>(all.lines), "line"),
                                  counted(std::ssize(logs.files), "log")));
  }
  if (all.skimmed_bytes > 0) {
    caveats.push_back(
        fmt::format("of {} of logs, {} were only skimmed for known messages and for words such as ERROR",
                    name_size(all.bytes), name_size(all.skimmed_bytes)));
  }
}

// For a job that shows no known failure.
void note_ominous_lines(const Logs& logs, std::vector<std::string>& caveats) {
  constexpr std::size_t kMostFiles = 3;
  std::size_t told = 0;
  for (const Logs::File& file : logs.files) {
    const Survey& survey = file.survey;
    if (!survey.first_ominous || !survey.last_ominous || ++told > kMostFiles) continue;
    const auto quoted = [&](const Survey::Line& line) {
      return fmt::format("{}:{}: {}", file.name, line.number, line.text);
    };
    if (survey.ominous_lines > 1) {
      caveats.push_back(fmt::format("{} speak of an error that may have mattered. The first is {}",
                                    counted(static_cast<std::int64_t>(survey.ominous_lines), "line"),
                                    quoted(*survey.first_ominous)));
      caveats.push_back("the last of them is " + quoted(*survey.last_ominous));
    } else if (survey.last_ominous->number != file.ominous_line && !file.outlived) {
      caveats.push_back("one line speaks of an error that may have mattered: " +
                        quoted(*survey.last_ominous));
    }
  }
}

std::optional<Finding> printed_report_in(const Logs& logs, const Attempt& attempt) {
  std::vector<Verdict> withdrawn;
  const auto found = std::find_if(attempt.rbegin(), attempt.rend(), [&](const Event* event) {
    const auto* printed = event->as<Printed>();
    if (printed != nullptr && printed->is_withdrawn) withdrawn.push_back(printed->report->verdict);
    return printed != nullptr && std::ranges::count(withdrawn, printed->report->verdict) == 0;
  });
  if (found == attempt.rend()) return std::nullopt;
  const Event& headline = **found;
  Finding report = *headline.as<Printed>()->report;
  report.evidence = {{logs.files[headline.file].name, headline.line, headline.text}};
  report.notes.emplace_back(
      "this is read from the report that the guard printed. The file that it saved holds more");
  return report;
}

// When the attempt failed, by the logs' own clocks. A scheduler may end a job days after it hung.
std::vector<Duration> times_of_failure(const Attempt& attempt) {
  std::vector<Duration> times;
  for (const Event* event : attempt) {
    if (event->as<Error>() != nullptr && event->as<Error>()->exception.facts.kind == ErrorKind::interruption)
      return {};
    if (event->tells_of_trouble() && event->time) times.push_back(*event->time);
  }
  return times;
}

// Most hosts print no progress of their own. But a call that began well after a port went down shows it.
std::optional<Duration> at_work_until(const Attempt& attempt) {
  constexpr Duration kClocksAndQueues = std::chrono::minutes(5);
  const auto first = std::ranges::find_if(attempt, [](const Event* event) { return event->as<Timeout>(); });
  if (first == attempt.end()) return std::nullopt;
  const std::optional<Duration> time = (*first)->time;
  const std::optional<Duration> limit = (*first)->as<Timeout>()->limit;
  return time && limit ? std::optional(*time - *limit - kClocksAndQueues) : std::nullopt;
}

// Every rank of a host tells of its ports, perhaps each in a file of its own.
void add_ports_down(AttemptReader& reader) {
  const std::optional<Duration> until = at_work_until(reader.events());
  std::set<std::pair<std::string, std::string>> seen;
  for (const Event* event : reader.events()) {
    const PortDown* down = event->as<PortDown>();
    const bool was_outlived = until && event->time && *event->time < *until;
    if (down != nullptr && !was_outlived && seen.emplace(down->host, down->port).second)
      reader.builder().snapshot().ports_down.push_back({down->host, down->port, reader.quote_of(*event)});
  }
}

void add_attempt(const Logs& logs, const Attempt& attempt, bool is_last, SnapshotBuilder& builder) {
  Snapshot& snapshot = builder.snapshot();
  for (const Event* event : attempt) {
    if (const Size* size = event->as<Size>())
      snapshot.job.world_size = std::max(snapshot.job.world_size, size->world);
  }
  AttemptReader reader(logs, attempt, builder);
  add_samples(reader);
  add_exit_states(reader);
  add_calls(reader);
  add_absences(reader);
  add_ports_down(reader);
  for (std::string& assumption : reader.rank_resolver().assumptions())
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
        "end too; if this was none, the cause is in the log of rank 0's host");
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

std::vector<Remains> Evidence::attempts() && {
  constexpr std::size_t kMostAttempts = 100;
  std::vector<Attempt> attempts = attempts_in(state_->logs);
  const bool has_recovered = !has_failed(attempts.back());
  const bool has_dumps = !state_->dumps.empty();
  Attempt last = attempts.back();
  std::erase_if(attempts, [](const Attempt& attempt) { return !has_failed(attempt); });
  const std::size_t failures = attempts.size();
  if (attempts.empty()) attempts.push_back(std::move(last));
  if (failures > kMostAttempts) attempts.erase(attempts.begin() + 1, attempts.end() - (kMostAttempts - 1));

  std::vector<Remains> remains;
  for (const Attempt& attempt : attempts) {
    SnapshotBuilder builder;
    // Each attempt's dumps overwrite those of the one before.
    if (&attempt == &attempts.back()) std::move(state_->dumps).move_into(builder, times_of_failure(attempt));
    add_attempt(state_->logs, attempt, &attempt == &attempts.back() && !has_recovered, builder);
    remains.push_back({std::move(builder).finish(), printed_report_in(state_->logs, attempt)});
  }
  std::vector<std::string>& caveats = remains.back().snapshot.caveats;
  if (failures == 0) note_ominous_lines(state_->logs, caveats);
  note_coverage(state_->logs, failures > 0 || has_dumps, caveats);
  if (failures > 0 && has_recovered)
    caveats.emplace_back("the job was started again, and shows no failure since");
  if (failures > kMostAttempts) {
    caveats.push_back(fmt::format("of {} failed attempts, only the first and the last {} are shown", failures,
                                  kMostAttempts - 1));
  }
  return remains;
}

}  // namespace lockstep::evidence
