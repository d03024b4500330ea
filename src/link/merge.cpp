#include "link/merge.h"

#include <algorithm>
#include <unordered_map>

#include "model/stack_table.h"

namespace lockstep::link {
namespace {

bool has_live_rank(const Snapshot& snapshot) {
  return std::ranges::any_of(snapshot.ranks, [](const Rank& rank) { return !rank.fate.process_gone; });
}

// Turns one part's indices into the whole's.
struct Renumbering {
  std::vector<StackId> stacks;
  std::vector<StreamId> streams;

  void apply(Exception& exception) const {
    exception.stack = stacks[exception.stack];
    for (Exception& earlier : exception.earlier) apply(earlier);
  }

  void apply(Rank& rank) const {
    for (Call& call : rank.calls) {
      if (call.stream != kNoStream) call.stream = streams[call.stream];
      call.stack = stacks[call.stack];
    }
    std::map<StreamId, Progress> progress;
    for (auto [stream, one] : rank.progress) {
      one.closed_by = stacks[one.closed_by];
      if (one.skipped) one.skipped->stack = stacks[one.skipped->stack];
      progress[streams[stream]] = one;
    }
    rank.progress = std::move(progress);
    for (StreamId& group : rank.untracked_channels) group = streams[group];
    for (Thread& thread : rank.threads) {
      thread.stack = stacks[thread.stack];
      if (thread.handling) apply(*thread.handling);
      if (thread.wait) thread.wait->stream = streams[thread.wait->stream];
    }
    for (IgnoredTimeout& ignored : rank.ignored_timeouts) ignored.stack = stacks[ignored.stack];
    for (UncheckedCalls& calls : rank.unchecked) calls.stack = stacks[calls.stack];
    rank.fate.stack = stacks[rank.fate.stack];
    if (rank.fate.exception) apply(*rank.fate.exception);
  }
};

}  // namespace

void shift_clock(Snapshot& snapshot, Duration offset) {
  snapshot.now += offset;
  for (Rank& rank : snapshot.ranks) {
    for (Call& call : rank.calls) call.time += offset;
    for (auto& entry : rank.progress) {
      if (entry.second.closed_at) *entry.second.closed_at += offset;
    }
    for (Thread& thread : rank.threads) {
      if (thread.wait) thread.wait->since += offset;
    }
    if (rank.left_at) *rank.left_at += offset;
    if (rank.backend_failure) rank.backend_failure->time += offset;
    if (rank.device_reading) {
      rank.device_reading->time += offset;
      rank.device_reading->moved_at += offset;
    }
    rank.fate.time += offset;
  }
}

Snapshot merge(Snapshot first, std::span<const Snapshot* const> others) {
  Snapshot whole = std::move(first);
  StackTable stacks(whole);
  std::unordered_map<std::uint64_t, StreamId> streams;
  for (StreamId id = 0; id < whole.streams.size(); ++id) streams[whole.streams[id].key] = id;
  std::vector<bool> is_taken(static_cast<std::size_t>(whole.job.world_size));
  for (const Rank& rank : whole.ranks) is_taken[static_cast<std::size_t>(rank.rank)] = true;

  for (const Snapshot* part : others) {
    const auto is_another_by_its_key = [&](const Stream& stream) {
      const auto known = streams.find(stream.key);
      return known != streams.end() &&
             (whole.streams[known->second].members != stream.members ||
              whole.streams[known->second].channel.has_value() != stream.channel.has_value());
    };
    if (part->job.world_size != whole.job.world_size ||
        std::ranges::any_of(part->streams, is_another_by_its_key))
      continue;
    if (has_live_rank(*part)) whole.now = std::min(whole.now, part->now);
    whole.clock_error = std::max(whole.clock_error, part->clock_error);
    whole.source.insert(part->source.begin(), part->source.end());
    Renumbering numbers;
    for (const Stack& stack : part->stacks) numbers.stacks.push_back(stacks.intern(stack));
    for (const Stream& stream : part->streams) {
      const auto [entry, is_new] =
          streams.try_emplace(stream.key, static_cast<StreamId>(whole.streams.size()));
      numbers.streams.push_back(entry->second);
      if (!is_new) continue;
      Stream& added = whole.streams.emplace_back(stream);
      added.timeout_set_at = numbers.stacks[added.timeout_set_at];
      if (added.channel) added.channel->group = numbers.streams[added.channel->group];
    }
    for (const Rank& rank : part->ranks) {
      if (is_taken[static_cast<std::size_t>(rank.rank)]) continue;
      is_taken[static_cast<std::size_t>(rank.rank)] = true;
      numbers.apply(whole.ranks.emplace_back(rank));
    }
  }
  std::ranges::sort(whole.ranks, {}, &Rank::rank);
  distrust_untracked_channels(whole);
  whole.single_host = std::ssize(whole.ranks) == whole.job.world_size;
  return whole;
}

}  // namespace lockstep::link
