#include "evidence/logs/log_reader.h"

#include <algorithm>

#include "errors/errors.h"
#include "evidence/events/aftermath.h"
#include "evidence/logs/call_lines.h"
#include "evidence/logs/continuations.h"
#include "evidence/logs/dump_starts.h"
#include "evidence/logs/exit_lines.h"
#include "evidence/logs/last_lines.h"
#include "evidence/logs/printed_reports.h"
#include "evidence/logs/prose.h"
#include "evidence/logs/stack_lines.h"
#include "evidence/logs/tool_lines.h"
#include "evidence/logs/tracebacks.h"

namespace lockstep::evidence {
namespace {

constexpr std::uint64_t kLinesThatFollow = 12;
constexpr std::uint64_t kLongestMessageOfNccl = 8;
constexpr std::uint64_t kLongestMessageOfAll = 1000;

const std::vector<std::string_view>& keywords() {
  static const std::vector<std::string_view> kAll = [] {
    std::vector<std::string_view> all(Tracebacks::keywords().begin(), Tracebacks::keywords().end());
    all.insert(all.end(), PrintedReports::keywords().begin(), PrintedReports::keywords().end());
    all.insert(all.end(), StackLines::keywords().begin(), StackLines::keywords().end());
    for (const LineFormat& format : line_formats()) all.push_back(format.keyword);
    for (const KnownError& known : known_errors()) {
      if (known.kind) all.push_back(known.text);
    }
    return all;
  }();
  return kAll;
}

// These only repeat that a worker failed.
bool is_launchers_own(const Exception& exception, const Stack& stack) {
  const std::string& type = exception.type;
  return type == "ChildFailedError" || type == "ProcessExitedException" || type == "ProcessRaisedException" ||
         type == "ActorDiedError" || type == "RayActorError" || type == "EngineDeadError" ||
         (!stack.empty() && stack.back().file.ends_with("/multiprocessing/spawn.py") &&
          stack.back().function == "join") ||
         (type == "CalledProcessError" && !stack.empty() && stack.back().file.ends_with("/launch.py"));
}

// NCCL warns of what it then does without, and of the connections that close as a job ends.
bool is_harmless_warning(std::string_view text) {
  static const Pattern kHarmless =
      R"(ibv_(?:open_device|get_device_list|query_\w+)|libibverbs|libmlx|[Pp]lugin|No device found|Could not (?:find|open)|)"
      R"(NET/OFI|Got (?:non-fatal )?async (?:error )?event|GID table changed|\[(?:Proxy )?Service|Connection closed by|)"
      R"(retrying|deprecated|[Ii]gnoring)";
  return kHarmless.find(text).has_value();
}

int status_told_by(const Exception& launchers) {
  static const Pattern kEnd = R"(died~with~<Signals\.\w+:~(\d{1,2})>|non-zero~exit~status~([1-9]\d{0,2}))";
  if (const auto found = kEnd.find(launchers.message))
    return found->number(2).value_or(-found->number(1).value_or(0));
  return contains(launchers.type, "Actor") ? Exit::kUnknownSignal : 1;
}

class LogReader {
 public:
  LogReader(Logs& logs, StackTable& stacks, const std::string& name)
      : logs_(logs),
        tracebacks_(logs.code, stacks),
        events_(logs.files.size()),
        call_lines_(events_, stacks),
        exit_lines_(events_, stacks),
        printed_reports_(events_),
        stack_lines_(events_, stacks),
        tool_lines_(events_, stacks),
        of_file_(line_source_of_file(name)) {
    logs.files.push_back({.name = name});
  }

  void take(const LogLine& line) {
    last_line_ = line.number;
    if (!line.text.empty()) last_lines_.add(line);
    prose_.add(line);
    stack_lines_.look_for_heading(line);
    aftermath_.add(line);
    const auto is_in_line = [&](std::string_view keyword) { return contains(line.text, keyword); };
    if (line.number > expects_until_ && !tracebacks_.is_open_at(line.number) && !printed_reports_.is_open() &&
        !stack_lines_.is_open_at(line.number) && std::ranges::none_of(keywords(), is_in_line)) {
      return;
    }
    for (Record& record : records_of(line, of_file_)) {
      continuations_.attribute(record);
      take(record);
    }
  }

  void finish() && {
    printed_reports_.close();
    stack_lines_.finish();
    tool_lines_.finish();
    if (last_warning_) events_.add_again(std::move(*last_warning_));
    for (auto& [port, event] : ports_down_) {
      if (event.line > aftermath_.last_progress()) events_.add_again(std::move(event));
    }
    std::vector<Event>& events = logs_.files.back().events = events_.finish(last_line_, aftermath_);
    prose_.drop_mentions(events);
    logs_.files.back().outlived = events_.last_outlived();
    logs_.files.back().ominous_line = last_lines_.ominous_line();
    for (Event& event : events) {
      if (auto* error = std::get_if<Error>(&event.what)) identify(error->exception, logs_.code.stacks);
    }
    if (std::ranges::none_of(events, &Event::tells_of_trouble)) add_last_sign(events);
  }

 private:
  void add_last_sign(std::vector<Event>& events) {
    if (cut_traceback_ && tracebacks_.is_open_at(last_line_)) {
      events.push_back(std::move(*cut_traceback_));
    } else if (traced_timeout_) {
      events.push_back(std::move(*traced_timeout_));
    } else if (std::optional<Event> dump = dump_starts_.unexplained()) {
      events.push_back(std::move(*dump));
    } else if (const auto line = last_lines_.ctrl_c()) {
      events.push_back(events_.event_of({.text = "^C", .line = *line}, CtrlC{}));
    }
  }

  bool was_just_seen(Meaning meaning, std::uint64_t line) const {
    const auto seen = last_seen_.find(meaning);
    return seen != last_seen_.end() && seen->second == line;
  }

  void take(const Record& record);
  void take_exception(const Record& record, Error error, bool follows_previous);
  void take_message(const Record& record, std::string_view message);
  bool add_reason(const Record& record, std::string_view reason);
  void take_port_down(const Record& record, std::string_view port);
  void apply(const Record& record, Meaning meaning, const Captures& found);

  Logs& logs_;
  Tracebacks tracebacks_;
  EventList events_;
  CallLines call_lines_;
  ExitLines exit_lines_;
  PrintedReports printed_reports_;
  StackLines stack_lines_;
  ToolLines tool_lines_;
  Prose prose_;
  Continuations continuations_;
  DumpStarts dump_starts_;
  LineSource of_file_;
  std::uint64_t last_line_ = 0;
  Aftermath aftermath_;
  LastLines last_lines_;

  // What earlier lines have begun.
  std::uint64_t expects_until_ = 0;
  std::map<Meaning, std::uint64_t> last_seen_;
  std::optional<LineSource> last_error_of_;
  std::optional<Event> cut_traceback_;
  std::optional<Event> traced_timeout_;
  std::optional<Event> last_warning_;
  std::map<std::pair<std::string, std::string>, Event> ports_down_;  // The latest for each host and port.
};

void LogReader::take(const Record& record) {
  if (printed_reports_.take(record)) return;
  if (stack_lines_.take(record)) return aftermath_.mark_moment();
  Tracebacks::Outcome outcome = tracebacks_.take(record);
  if (outcome.ends) cut_traceback_.reset();
  if (outcome.ends && !outcome.error) last_lines_ = {};
  if (outcome.begins) {
    cut_traceback_ = events_.event_of(record, Error{{.type = "an exception",
                                                     .message = "the log ends before its message",
                                                     .facts = {.code = ErrorCode::message_cut_off}}});
  }
  if (outcome.is_taken) return;
  std::optional<std::string_view> message;
  if (last_error_of_ == record.line_source && !record.text.empty()) {
    if (record.line <= expects_until_) message = record.text;
    last_error_of_.reset();
  }
  for (const LineFormat& format : line_formats()) {
    const auto lead = format.follows ? last_seen_.find(*format.follows) : last_seen_.end();
    const bool is_due = lead != last_seen_.end() && record.line - lead->second <= kLinesThatFollow;
    if (format.follows ? !is_due : !contains(record.text, format.keyword)) continue;
    for (std::string_view rest = record.text; const auto found = format.pattern.consume(rest);) {
      expects_until_ = record.line + kLinesThatFollow;
      last_seen_[format.follows.value_or(format.meaning)] = record.line;
      if (format.meaning == Meaning::native_error && !message) message = (*found)[1];
      if (format.meaning == Meaning::nccls_reason && add_reason(record, (*found)[1])) return;
      apply(record, format.meaning, *found);
    }
  }
  if (outcome.error && outcome.relayed_rank) {
    Event raised =
        events_.event_of(record, Error{std::move(outcome.error->exception), Error::Weight::fatal, true});
    raised.line_source = {.rank = outcome.relayed_rank};
    return events_.add_error(std::move(raised), false);
  }
  if (outcome.error) return take_exception(record, std::move(*outcome.error), outcome.follows_previous);

  const KnownError* symptom = symptom_in(record.text);
  // torchrun logs a signal from outside as a warning.
  const bool is_alarming = symptom != nullptr && !contains(record.text, "NCCL INFO") &&
                           !was_just_seen(Meaning::waiting_to_form, record.line) &&
                           (!record.is_mere_warning || symptom->kind == ErrorKind::interruption ||
                            symptom->kind == ErrorKind::timeout || symptom->kind == ErrorKind::library_check);
  if (was_just_seen(Meaning::ras_counts, record.line)) return aftermath_.mark_moment();
  if (message || is_alarming) take_message(record, message.value_or(record.text));
  // The same line may be a known symptom too, and that is dropped if a few lines follow.
  if (was_just_seen(Meaning::nccl_warning, record.line) && !is_harmless_warning(record.text)) {
    Event warned = events_.event_of(record, Error{});
    warned.what = Error{{.message = warned.text}, Error::Weight::last_resort};
    last_warning_ = std::move(warned);
    aftermath_.mark_moment();
  }
}

void LogReader::take_exception(const Record& record, Error error, bool follows_previous) {
  if (is_launchers_own(error.exception, logs_.code.stacks[error.exception.stack])) {
    if (error.exception.type != "ProcessRaisedException")
      exit_lines_.add_exit(record, {},
                           {.by = Exit::By::outer_wrapper, .status = status_told_by(error.exception)});
    return;
  }
  if (facts_of(error.exception.type, error.exception.message).kind != ErrorKind::own)
    error.weight = Error::Weight::fatal;
  Event raised = events_.event_of(record, std::move(error));
  // A launcher repeats its worker's traceback, after a line that says whose it is.
  if (!record.line_source.is_one_process())
    raised.line_source = exit_lines_.last_named().value_or(record.line_source);
  events_.add_error(std::move(raised), follows_previous);
}

// False if the source has no recent error for it to go with.
bool LogReader::add_reason(const Record& record, std::string_view reason) {
  Event* recent = events_.recent_error(record.line_source, record.line, kLongestMessageOfNccl);
  if (recent == nullptr) return false;
  reason = reason.substr(0, kLongestText);
  Error& begun = std::get<Error>(recent->what);
  begun.weight = Error::Weight::fatal;
  std::string& whole = begun.exception.message;
  whole.resize(std::min(whole.size(), kLongestText));
  if (reason.starts_with("nccl")) {
    whole.append("\n").append(reason);
  } else {
    // The reason says more than the exception's own first line.
    whole.insert(0, std::string(reason) + "\n");
    recent->line = record.line;
    recent->text = reason;
  }
  return true;
}

void LogReader::take_message(const Record& record, std::string_view message) {
  message = message.substr(0, kLongestText);
  message.remove_prefix(std::min(message.find_first_not_of(" \t"), message.size()));
  const bool is_nccls_reason =
      message.starts_with("nccl") || was_just_seen(Meaning::last_nccl_error, record.line - 1);
  if (is_nccls_reason && add_reason(record, message)) return;
  Error error{{.message = std::string(message)}};
  // NCCL warns of connections that it then retries, and of those that close as the job ends.
  const ErrorKind kind = facts_of("", message).kind;
  if (contains(message, "NCCL WARN") && !contains(message, "Got completion") &&
      kind != ErrorKind::library_check)
    error.weight = Error::Weight::waiting;
  if (was_just_seen(Meaning::may_recover, record.line)) error.weight = Error::Weight::waiting;
  if (const KnownError* symptom = symptom_in(message); symptom != nullptr && symptom->may_pass) {
    error.weight = Error::Weight::momentary;
    aftermath_.mark_moment();
  }
  Event told = events_.event_of(record, std::move(error));
  if (was_just_seen(Meaning::async_error, record.line)) dump_starts_.backdate(told);
  events_.add_error(std::move(told), false);
}

void LogReader::take_port_down(const Record& record, std::string_view port) {
  constexpr std::size_t kMostPorts = 1024;
  constexpr std::size_t kLongestHost = 255;
  const PortDown down{std::string(record.nccls_host.substr(0, kLongestHost)), std::string(port)};
  if (ports_down_.size() == kMostPorts) ports_down_.erase(ports_down_.begin());
  ports_down_.insert_or_assign({down.host, down.port}, events_.event_of(record, down));
  aftermath_.mark_moment();
}

void LogReader::apply(const Record& record, Meaning meaning, const Captures& found) {
  switch (meaning) {
    case Meaning::waiting_to_form:
      events_.add(record, Size{.world = found.number(1).value_or(0)});
      return events_.add_error(
          events_.event_of(record, Error{{.message = std::string(record.text.substr(0, kLongestText))},
                                         Error::Weight::waiting}),
          false);
    case Meaning::last_nccl_error:
      last_error_of_ = record.line_source;
      return;
    case Meaning::trace_of_timeout:
      traced_timeout_ = events_.event_of(record, Timeout{});
      return;
    case Meaning::dump_began:
      return dump_starts_.add(events_.event_of(record, Alarm{.is_timeout = false}));
    case Meaning::start:
    case Meaning::first_failure:
      dump_starts_.clear();
      return exit_lines_.take(record, meaning, found);
    case Meaning::error_was_fatal:
      if (Event* latest = events_.recent_error(record.line_source, record.line, kLongestMessageOfAll))
        std::get<Error>(latest->what).weight = Error::Weight::fatal;
      return;
    case Meaning::lost_host:
      // SLURM's words for the same thing are a known symptom.
      return take_message(record, std::string("Node failure on ").append(found[1]));
    case Meaning::port_down:
      return take_port_down(record, found[1]);
    case Meaning::out_of_memory:
      return events_.add(record, OutOfMemory{});
    case Meaning::world_size:
      return events_.add(record, Size{.world = found.number(1).value_or(0)});
    case Meaning::workers_per_host:
      return events_.add(record, Size{.workers = found.number(1).value_or(0)});
    case Meaning::lost_store:
      logs_.files.back().lost_store = true;
      return;
    case Meaning::hidden_repeats:
      if (symptom_in(record.text) != nullptr) logs_.files.back().hides_repeats = true;
      return;
    default:
      call_lines_.take(record, meaning, found);
      tool_lines_.take(record, meaning, found);
      exit_lines_.take(record, meaning, found);
  }
}

}  // namespace

void read_log(Input& input, Logs& logs, StackTable& stacks) {
  LogReader reader(logs, stacks, input.name());
  try {
    read_log_lines(
        input, keywords(), [&](const LogLine& line) { reader.take(line); }, logs.files.back().survey);
  } catch (const BadInput&) {
    std::move(reader).finish();
    throw;
  }
  std::move(reader).finish();
}

}  // namespace lockstep::evidence
