#include "evidence/events/line_source.h"

#include <algorithm>

#include "evidence/events/pattern.h"

namespace lockstep::evidence {
namespace {

// Six digits at most, which keeps every rank below kMostRanks.
const std::string kRank = R"((\d{1,6}))";
const std::string kClock = R"((\d\d):(\d\d):(\d\d))";

// Takes the month, day, hour, minute and second from `first` on. Only the order of times matters.
void set_time(Record& record, const Captures& found, std::size_t first) {
  if (record.time) return;
  std::int64_t seconds = 0;
  for (const int units : {0, 31, 24, 60, 60}) seconds = seconds * units + found.number(first++).value_or(0);
  record.time = std::chrono::seconds(seconds);
}

void set_level(Record& record, std::string_view level) {
  record.is_mere_warning = !level.empty() && level[0] != 'E' && level[0] != 'F' && level[0] != 'C';
}

struct Prefix {
  Pattern pattern;
  void (*apply)(Record&, const Captures&);
};

const std::vector<Prefix>& prefixes() {
  static const std::vector<Prefix> kPrefixes = {
      // torch's own tag.
      {R"(^\s?\[rank)" + kRank + R"(\]:( )?)",
       [](Record& r, const Captures& c) {
         r.line_source.rank = c.number(1);
         r.is_uncaught = !c[2].empty();
       }},
      // c10's logger, and torchrun's since 2.3.
      {R"(^\s?\[([IWEF])(?:(\d\d?)(\d\d) )" + kClock + R"(\.\d+)? [\w.]+:\d+\] ?)",
       [](Record& r, const Captures& c) {
         set_level(r, c[1]);
         if (!c[2].empty()) set_time(r, c, 2);
       }},
      {R"(^\s?([VIWEFC])(\d\d)(\d\d) )" + kClock + R"(\.\d+ +(\d+) \S+:\d+\] ?)",
       [](Record& r, const Captures& c) {
         set_level(r, c[1]);
         set_time(r, c, 2);
         r.logger_id = c[7];
       }},
      // SGLang. Only with tensor parallelism alone is TP's number the rank.
      {R"(^\[(?:\d{4}-(\d\d)-(\d\d) )" + kClock + R"((?:\.\d+)? )?(((?:[DP]P\d+ )*)TP)" + kRank +
           R"((?: EP\d+)?( PP\d+)?)\] ?)",
       [](Record& r, const Captures& c) {
         if (!c[1].empty()) set_time(r, c, 1);
         if (c[7].empty() && c[9].empty()) {
           r.line_source.rank = c.number(8);
         } else {
           r.line_source.member = c[6];
         }
         r.tags_first_line_only = true;
       }},
      // Timestamps, with a container runtime's series or a logger's level.
      {R"(^\[?\d{4}[-/](\d\d)[-/](\d\d)[T _])" + kClock +
           R"((?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?\]?(?: std(?:out|err) [FP])?(?: \[?(INFO|WARNING|DEBUG)\]?)?[ \t]?)",
       [](Record& r, const Captures& c) {
         set_time(r, c, 1);
         set_level(r, c[6]);
       }},
      {R"(^\[?\d\d:\d\d:\d\d(?:[.,]\d+)?\]? ?)", [](Record&, const Captures&) {}},
      // torchrun --tee.
      {R"(^\s?\[(?:default|trainer|worker))" + kRank + R"(\]:)",
       [](Record& r, const Captures& c) { r.line_source.local_rank = c.number(1); }},
      {R"(^\s?\[([\w.-]+):(\d{1,2})\]:)",
       [](Record& r, const Captures& c) {
         r.line_source.host = c[1];
         r.line_source.local_rank = c.number(2);
       }},
      // mpirun --tag-output, and the prefix of Open MPI's crash reports.
      {R"(^\s?\[(?:[\w@-]+,)+)" + kRank + R"(\] ?<std(?:out|err)>: ?)",
       [](Record& r, const Captures& c) {
         r.line_source.task = c.number(1);
         r.line_source.is_mpi_task = true;
       }},
      {R"(^\s?\[\d+,mpirank:)" + kRank + R"(,[\w.-]+\]<std(?:out|err)>: ?)",
       [](Record& r, const Captures& c) { r.line_source.rank = c.number(1); }},
      {R"(^\[([\w.-]+):(\d+)\] )",
       [](Record& r, const Captures& c) {
         if (r.line_source.task) return;
         r.line_source.host = c[1];
         r.line_source.pid = c.number(2);
       }},
      // NCCL's own lines.
      {R"(^([\w.-]+):(\d+):\d+ \[\d+\] )",
       [](Record& r, const Captures& c) {
         r.nccls_host = c[1];
         r.line_source.pid = c.number(2);
       }},
      // vLLM's logger.
      {R"(^(INFO|WARNING|ERROR) (\d\d)-(\d\d) )" + kClock + R"( \[?[\w./]+:\d+\] ?)",
       [](Record& r, const Captures& c) {
         set_level(r, c[1]);
         set_time(r, c, 2);
       }},
      // vLLM's workers, with tensor parallelism alone.
      {R"(^\s?\((?:Vllm)?Worker[_ ]TP)" + kRank + R"((?:_EP\d+)? pid=(\d+)\) ?)",
       [](Record& r, const Captures& c) {
         r.line_source.rank = c.number(1);
         r.line_source.pid = c.number(2);
       }},
      // Ray and vLLM.
      {R"(^\s?\([\w.<>]*(?:[\[ ]rank=)" + kRank + R"(\]?)? ?pid=(\d+)(?:, ip=([\w.:]+))?\) ?)",
       [](Record& r, const Captures& c) {
         if (!c[1].empty()) r.line_source.rank = c.number(1);
         r.line_source.pid = c.number(2);
         r.line_source.host = c[3];
       }},
      // Applications' own tags. torch's "[Rank 3]" counts within a group, and is no prefix.
      {R"(^\[(?:RANK|rank)[ :=_]? ?)" + kRank + R"(\] ?)",
       [](Record& r, const Captures& c) { r.line_source.rank = c.number(1); }},
      // srun --label.
      {R"(^ {0,4})" + kRank + R"(:(?: |$))",
       [](Record& r, const Captures& c) { r.line_source.task = c.number(1); }},
      // pdsh. Without a digit, a host's name cannot be told from a word.
      {R"(^([a-z0-9][a-z0-9_.-]*\d[a-z0-9_.-]*):(?: |$))",
       [](Record& r, const Captures& c) { r.line_source.host = c[1]; }},
      {R"(^(?:(?:\S+ )?\[std(?:out|err)\]|std(?:out|err):|\[\d+\]|\[pod/\S+\]|[\w-]+ +\|) )",
       [](Record&, const Captures&) {}},
  };
  return kPrefixes;
}

void take_prefixes(Record& record) {
  constexpr int kMostStacked = 12;
  for (int taken = 0; taken < kMostStacked; ++taken) {
    const auto takes = [&](const Prefix& prefix) {
      const auto found = prefix.pattern.consume(record.text);
      if (found) prefix.apply(record, *found);
      return found.has_value();
    };
    if (std::ranges::none_of(prefixes(), takes)) return;
  }
}

// nccl2's tag stays in the text. Its rank is the global one only in the default group.
void read_group_tag(Record& record) {
  static const Pattern kTag = R"(\[TC\]\[rank=)" + kRank + R"(\]\[name=([^\]]{0,200})\])";
  const auto tag = contains(record.text, "[TC][") ? kTag.find(record.text) : std::nullopt;
  if (!tag) return;
  record.group = (*tag)[2];
  LineSource& line_source = record.line_source;
  if (record.group == "0" && !line_source.rank) line_source.rank = tag->number(1);
  if (!line_source.is_one_process()) line_source.member = (*tag)[0];
}

}  // namespace

LineSource line_source_of_file(std::string_view path) {
  static const Pattern kTorchrun = R"(^(?:(.*)/)?attempt_\d+/)" + kRank + R"(/[^/]+$)";
  static const Pattern kByRank = R"((?i)(node|machine|local)?[-_.]?rank[-_.]?)" + kRank + R"((?:\D|$))";
  if (const auto found = kTorchrun.find(path))
    return {.local_rank = found->number(2), .folder = std::string((*found)[1])};
  const std::string_view name = path.substr(path.rfind('/') + 1);
  const auto found = kByRank.find(name);
  return found && (*found)[1].empty() ? LineSource{.rank = found->number(2)} : LineSource{};
}

std::vector<Record> records_of(const LogLine& line, const LineSource& of_file) {
  // Where a record begins in mid-line: after a progress bar, a prefix that is unknown, or another record.
  static const Pattern kStart = R"(\[(?:rank|default)\d{1,6}\]:|\[[IWEF](?:\d{3,4} [\d:.]+)? [\w.]+:\d+\])";
  constexpr std::size_t kMostRecords = 4096;
  std::vector<Record> records;
  for (std::string_view rest = line.text;
       records.empty() || (!rest.empty() && records.size() < kMostRecords);) {
    Record record{.line_source = of_file, .text = rest, .line = line.number};
    take_prefixes(record);
    const auto next = record.text.empty() ? std::nullopt : kStart.find(record.text.substr(1));
    const std::size_t end =
        next ? static_cast<std::size_t>((*next)[0].data() - record.text.data()) : record.text.size();
    rest = record.text.substr(end);
    record.text = record.text.substr(0, end);
    read_group_tag(record);
    records.push_back(std::move(record));
  }
  return records;
}

}  // namespace lockstep::evidence
