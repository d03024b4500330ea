#include "diagnose/device_queues.h"

#include <algorithm>
#include <deque>
#include <set>

namespace lockstep::diagnosis {
namespace {

// One device queue of one rank: its calls in order, and the points at which it waits for a call to end.
struct Queue {
  struct Step {
    const Call* call;
    bool is_gate;
  };
  const Rank* rank;
  std::deque<Step> steps;
};

std::vector<Queue> queues_of(const Job& job, const Rank& rank) {
  std::multimap<std::pair<std::uint64_t, bool>, std::pair<std::uint8_t, Queue::Step>> in_order;
  for (const Call& call : rank.calls) {
    if (call.sequence == 0 || !job.stream(call.stream).queued || call.state == CallState::held) continue;
    in_order.insert({{call.position, true}, {call.queue, {&call, false}}});
    if (call.awaited) {
      in_order.insert({{call.awaited->position, false}, {call.awaited->queue, {&call, true}}});
    } else if (call.in_backward) {
      // DDP waits on a future, which nobody sees, some time before the next step.
      in_order.insert({{UINT64_MAX, false}, {call.queue, {&call, true}}});
    }
  }
  std::map<std::uint8_t, Queue> queues;
  for (const auto& entry : in_order) {
    const auto& [number, step] = entry.second;
    if (number == Call::kUnknownQueue && step.is_gate) continue;
    queues.try_emplace(number, Queue{&rank, {}}).first->second.steps.push_back(step);
  }
  std::vector<Queue> all;
  all.reserve(queues.size());
  for (auto& entry : queues) all.push_back(std::move(entry.second));
  return all;
}

}  // namespace

bool call_needs(const Stream& stream, const Call& call, int self, int member) {
  const Signature& signature = call.signature;
  if (signature.count == 0 && signature.op != Op::all_to_all) return false;
  const bool pair_of_blocking_ranks = !stream.queued && stream.members.size() == 2;
  switch (signature.op) {
    case Op::send:
      return !stream.queued;
    case Op::broadcast:
    case Op::scatter:
      return member == signature.root || pair_of_blocking_ranks;
    case Op::gather:
    case Op::reduce:
      return self == signature.root || pair_of_blocking_ranks;
    case Op::all_to_all: {
      const auto index =
          static_cast<std::size_t>(std::ranges::find(stream.members, member) - stream.members.begin());
      if (call.receives.size() == 1) return call.receives[0] > 0;
      return index < call.receives.size() && call.receives[index] > 0;
    }
    default:
      return true;
  }
}

DeviceQueues run_device_queues(const Job& job, Outlook outlook) {
  std::vector<Queue> queues;
  std::map<std::pair<int, StreamId>, std::set<std::uint64_t>> unstarted;
  for (const Rank& rank : job.ranks()) {
    for (Queue& queue : queues_of(job, rank)) {
      for (const Queue::Step& step : queue.steps) {
        if (!step.is_gate) unstarted[{rank.rank, step.call->stream}].insert(step.call->sequence);
      }
      queues.push_back(std::move(queue));
    }
  }
  // How many of a call's members, in order, are known to have started it.
  std::map<std::pair<StreamId, std::uint64_t>, std::size_t> members_started;
  const auto has_started = [&](int member, const Call& call) {
    const Arrival arrival = job.arrival(member, call.stream, call.sequence);
    const auto waiting = unstarted.find({member, call.stream});
    return arrival == Arrival::unknown ||
           (arrival == Arrival::made &&
            (waiting == unstarted.end() || !waiting->second.contains(call.sequence)));
  };
  const auto can_end = [&](const Rank& rank, const Call& call) {
    const Stream& stream = job.stream(call.stream);
    if (call.state == CallState::failed || !is_reliable_at(rank, call.stream, call.sequence)) return true;
    std::size_t& started = members_started[{call.stream, call.sequence}];
    while (started < stream.members.size() && has_started(stream.members[started], call)) ++started;
    return std::all_of(stream.members.begin() + static_cast<std::ptrdiff_t>(started), stream.members.end(),
                       [&](int member) {
                         return has_started(member, call) ||
                                (outlook == Outlook::best && !call_needs(stream, call, rank.rank, member));
                       });
  };
  for (bool moved = true; moved;) {
    moved = false;
    for (Queue& queue : queues) {
      for (; !queue.steps.empty(); queue.steps.pop_front(), moved = true) {
        const Queue::Step& step = queue.steps.front();
        if (step.is_gate && !can_end(*queue.rank, *step.call)) break;
        if (!step.is_gate) unstarted[{queue.rank->rank, step.call->stream}].erase(step.call->sequence);
      }
    }
  }
  DeviceQueues result;
  for (const auto& [key, calls] : unstarted) {
    if (!calls.empty()) result.first_unstarted[key] = *calls.begin();
  }
  for (const Queue& queue : queues) {
    if (!queue.steps.empty() && !queue.rank->fate.process_gone)
      result.halted_at.emplace(queue.rank, queue.steps.front().call);
  }
  return result;
}

}  // namespace lockstep::diagnosis
