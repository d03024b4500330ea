#include "evidence/dumps.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <numeric>
#include <set>
#include <tuple>
#include <utility>

#include "evidence/dump.h"
#include "evidence/dump_ages.h"
#include "evidence/dump_channels.h"
#include "evidence/dump_operations.h"
#include "evidence/dump_states.h"
#include "evidence/dump_statuses.h"

namespace lockstep::evidence {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kLargestDump = std::size_t{512} << 20U;

struct NamedDump {
  std::string file;
  Dump dump;
  std::size_t worlds = 0;  ///< How often it shows the default group being made.
};

int rank_in_name(std::string_view name) {
  for (const std::string_view ending : {".gz", ".json", ".pkl", ".pickle"}) {
    if (name.ends_with(ending)) name.remove_suffix(ending.size());
  }
  const std::string_view digits = name.substr(name.find_last_not_of("0123456789") + 1);
  if (digits.empty()) {
    throw BadInput(
        "a dump's rank is known only from its file's name, and this name does not end in a number. "
        "Name it as torch does, such as nccl_trace_rank_3");
  }
  int rank = kMostRanks;
  std::from_chars(digits.data(), digits.data() + digits.size(), rank);
  if (rank >= kMostRanks) {
    throw BadInput(
        fmt::format("the number that ends a dump's name is its rank, and {} is beyond the limit of "
                    "{} ranks",
                    digits, with_commas(kMostRanks)));
  }
  return rank;
}

// After destroy_process_group, c10d gives out the same names again. Returns how many worlds there were.
std::size_t drop_earlier_worlds(Dump& dump) {
  std::map<std::string_view, std::set<std::int64_t>> world_ids;  // By backend, for each counts by itself.
  for (const DumpGroup& group : dump.groups) {
    if (group.name == "0") world_ids[group.backend].insert(group.id);
  }
  std::map<std::pair<std::string_view, std::string_view>, std::int64_t> latest_ids;
  for (const DumpGroup& group : dump.groups) {
    std::int64_t& latest = latest_ids[{group.name, group.backend}];
    latest = std::max(latest, group.id);
  }
  std::vector<bool> is_earlier;
  for (const DumpGroup& group : dump.groups) {
    const auto worlds = world_ids.find(group.backend);
    is_earlier.push_back(group.id < latest_ids[{group.name, group.backend}] ||
                         (worlds != world_ids.end() && group.id < *worlds->second.rbegin()));
  }
  std::erase_if(dump.calls, [&](const Call& call) { return is_earlier[call.stream]; });
  std::size_t most = 0;
  for (const auto& entry : world_ids) most = std::max(most, entry.second.size());
  return most;
}

// A folder of dumps often holds some of an earlier run, or of a child process with a world of its own.
int usual_world_size(const std::map<int, NamedDump>& dumps) {
  std::map<int, std::size_t> counts;
  for (const auto& entry : dumps) {
    if (entry.second.dump.world_size != 0) ++counts[entry.second.dump.world_size];
  }
  std::pair<std::size_t, int> best;
  for (const auto& [size, count] : counts) best = std::max(best, {count, size});
  return best.second;
}

// A rank that is killed writes no dump, and so leaves in place the one from an earlier hang.
void drop_stale(std::map<int, NamedDump>& dumps, std::span<const Duration> failures,
                std::vector<std::string>& caveats) {
  DumpsByRank by_rank;
  for (const auto& [rank, named] : dumps) by_rank[rank] = &named.dump;
  if (const auto date = date_if_of_another_run(by_rank, failures)) {
    caveats.push_back(
        fmt::format("left out the dumps, which end at {} and so are of another run than the log", *date));
    return dumps.clear();
  }
  const Ranks stale = ranks_with_older_dumps(by_rank);
  for (const int rank : stale) dumps.erase(rank);
  if (!stale.empty())
    caveats.push_back(
        fmt::format("left out the dump of {}, which is of an earlier run or moment", name_ranks(stale)));
}

std::string describe_end(const Snapshot& snapshot, const Rank& rank) {
  if (rank.calls.empty()) return rank.forgot_streams ? "no unfinished call" : "the dump holds no calls";
  auto call = std::ranges::find(rank.calls, CallState::failed, &Call::state);
  const bool is_unfinished = call != rank.calls.end();
  if (!is_unfinished) --call;
  const Stream& stream = snapshot.streams[call->stream];
  return fmt::format("{}: {}, {} group {}", is_unfinished ? "first unfinished call" : "last call",
                     describe(call->signature),
                     stream.channel ? "in" : fmt::format("call {} of", call->sequence), stream.label);
}

// Finds the stream for each group of each dump.
class GroupStreams {
 public:
  explicit GroupStreams(SnapshotBuilder& builder) : builder_(builder) {}

  StreamId stream_of(const DumpGroup& group) {
    // The parts of a split group share one name.
    const Ranks* members = group.name == "0" ? nullptr : group.members.get();
    const auto [entry, is_new] = ids_.try_emplace({group.name, group.backend, members});
    std::vector<Stream>& streams = builder_.snapshot().streams;
    if (is_new && names_.insert(group.name).second) {
      entry->second = builder_.group(group.name);
    } else if (is_new) {
      entry->second = static_cast<StreamId>(streams.size());
      streams.push_back({.name = group.name, .label = group.name == "0" ? "default" : group.name});
    }
    describe_stream(group, streams[entry->second]);
    return entry->second;
  }

 private:
  static void describe_stream(const DumpGroup& group, Stream& stream) {
    if (group.name != "0" && !group.description.empty() && group.description != "undefined")
      stream.label = group.description;
    stream.backend = group.backend;
    stream.queued = is_queued(group.backend);
    if (group.members && group.members->size() > stream.members.size()) stream.members = *group.members;
    if (!group.timeout) return;
    stream.timeout = group.timeout;
    if (*group.timeout != 10min && *group.timeout != 30min)
      stream.timeout_source = Stream::TimeoutSource::script;
  }

  SnapshotBuilder& builder_;
  std::map<std::tuple<std::string, std::string, const Ranks*>, StreamId> ids_;
  std::set<std::string> names_;
};

// For groups whose members no dump lists: the whole world, or those that called.
void guess_members(Snapshot& snapshot, const std::vector<Rank*>& ranks) {
  std::map<StreamId, Ranks> callers;
  for (const Rank* rank : ranks) {
    for (const auto& entry : rank->progress) {
      if (snapshot.streams[entry.first].members.empty()) callers[entry.first].push_back(rank->rank);
    }
  }
  bool has_world = false;
  for (auto& [id, members] : callers) {
    if (snapshot.streams[id].name == "0" && !std::exchange(has_world, true)) {
      members.resize(static_cast<std::size_t>(snapshot.job.world_size));
      std::iota(members.begin(), members.end(), 0);
    }
    snapshot.streams[id].members = std::move(members);
  }
}

}  // namespace

struct Dumps::State {
  std::map<int, NamedDump> by_rank;
  DumpStacks stacks;
  MemberLists lists;
  Document document;
};

Dumps::Dumps() : state_(std::make_unique<State>()) {}
Dumps::Dumps(Dumps&&) noexcept = default;
Dumps& Dumps::operator=(Dumps&&) noexcept = default;
Dumps::~Dumps() = default;

bool Dumps::empty() const {
  return state_->by_rank.empty();
}

void Dumps::add(Input& input) {
  const std::string bytes = input.read_all(kLargestDump);
  (input.kind() == Input::Kind::json_dump ? read_json : read_pickle)(bytes, state_->document);
  Dump dump = read_dump(state_->document, bytes.size(), state_->stacks, state_->lists);

  const int rank = rank_in_name(input.name());
  if (dump.world_size != 0 && rank >= dump.world_size) {
    throw BadInput(fmt::format("its name says that it is the dump of rank {}, but its job had only {}", rank,
                               counted(dump.world_size, "rank")));
  }
  if (const auto other = state_->by_rank.find(rank); other != state_->by_rank.end()) {
    throw BadInput(fmt::format("rank {} has a dump already, {}. Give the dumps of one run at a time", rank,
                               other->second.file));
  }
  const std::size_t worlds = drop_earlier_worlds(dump);
  state_->by_rank.emplace(rank, NamedDump{input.name(), std::move(dump), worlds});
}

void Dumps::move_into(SnapshotBuilder& builder, std::span<const Duration> failures) && {
  state_->document = {};
  Snapshot& snapshot = builder.snapshot();
  const int world_size = usual_world_size(state_->by_rank);
  const std::size_t strays = std::erase_if(state_->by_rank, [&](const auto& entry) {
    return entry.second.dump.world_size != 0 && entry.second.dump.world_size != world_size;
  });
  if (strays != 0) {
    snapshot.caveats.push_back(fmt::format("left out {} of another job, whose world does not have {}",
                                           counted(static_cast<std::int64_t>(strays), "dump"),
                                           counted(world_size, "rank")));
  }
  drop_stale(state_->by_rank, failures, snapshot.caveats);

  std::size_t most_worlds = 0;
  for (const auto& [number, named] : state_->by_rank) {
    most_worlds = std::max(most_worlds, named.worlds);
    snapshot.job.world_size = std::max({snapshot.job.world_size, named.dump.least_world_size, number + 1});
  }

  GroupStreams group_streams(builder);
  std::vector<std::optional<StackId>> stack_ids(state_->stacks.size());
  StatusesByRank statuses;
  std::vector<Rank*> ranks;
  for (auto& [number, named] : state_->by_rank) {
    Dump& dump = named.dump;

    Rank& rank = *ranks.emplace_back(&builder.rank(number));
    rank.forgot_streams = dump.lost_calls;
    if (!dump.lost_calls && named.worlds < most_worlds && most_worlds > 1) {
      // Its calls are those of a world that the others have left.
      rank.forgot_streams = true;
      continue;
    }
    RankStatuses& known = statuses[number] = {&rank, &dump.statuses};
    std::vector<StreamId> stream_ids(dump.groups.size(), kNoStream);
    for (Call& call : dump.calls) {
      StreamId& stream = stream_ids[call.stream];
      if (stream == kNoStream) {
        const DumpGroup& group = dump.groups[call.stream];
        stream = group_streams.stream_of(group);
        rank.progress[stream] = group.progress;
        known.ids[stream] = group.id;
        if (!dump.library_version.empty()) snapshot.job.versions[group.backend] = dump.library_version;
      }
      std::optional<StackId>& stack = stack_ids[call.stack];
      if (!stack) stack = builder.intern(state_->stacks.stack(call.stack));
      call.stream = stream;
      call.stack = *stack;
      snapshot.now = std::max(snapshot.now, call.time);
    }
    rank.calls = std::move(dump.calls);
  }
  sort_into_channels(snapshot, ranks);
  guess_members(snapshot, ranks);
  recall_counts(snapshot.streams, statuses);
  settle_states(snapshot.streams, ranks);
  mark_stale_calls(snapshot.streams, statuses);
  for (Rank* rank : ranks)
    rank->quotes.push_back({state_->by_rank.at(rank->rank).file, 0, describe_end(snapshot, *rank)});
}

}  // namespace lockstep::evidence
