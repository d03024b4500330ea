// World: the path that every call takes.
#include <algorithm>
#include <thread>
#include <utility>

#include "board/strict_check.h"
#include "model/hash.h"
#include "os/clock.h"
#include "tap/group.h"
#include "tap/process_state.h"

namespace lockstep::tap {
namespace {

using namespace std::chrono_literals;

// The monitor waits up to 5 s for the other members, and then needs a moment to report.
constexpr Duration kLongestHold = 10s;
// A backend numbers a call as it takes it. One that keeps a call for longer than this is waiting for a peer.
constexpr Duration kLongestHandOver = 1s;
constexpr std::int64_t kMostMetricElements = 16;

thread_local bool is_estimating_time = false;

std::string explain_refusal(int rank, const board::Record& mine, const board::Dispute& dispute,
                            const std::string& group) {
  std::string text = "lockstep: rank " + std::to_string(rank) + " called " + describe(mine.signature);
  const std::string peer = "rank " + std::to_string(dispute.peer);
  if (dispute.difference == Difference::none) {
    text += " after an earlier call had differed from " + peer + "'s";
  } else {
    text += " while " + peer + " called " + describe(dispute.theirs);
  }
  if (dispute.difference == Difference::memory_order) text += ", laid out differently in memory";
  if (dispute.difference == Difference::intent) text += ", for another purpose";
  if (dispute.difference == Difference::splits) text += ", with splits that do not match";
  return text + " (group \"" + group + "\", call " + std::to_string(mine.sequence) +
         "). The call was not sent. See Lockstep's report for the cause.";
}

}  // namespace

void World::set_estimating(bool is_estimating) {
  is_estimating_time = is_estimating;
}

World::Ticket World::enter(const CallSpec& call) {
  const auto on = CudaStream::current(call.device);
  Launch launch;
  Ticket ticket = record(call, on, launch);
  if (on && ticket.position != 0) marks_.begin_call(ticket.position, ticket.is_timed_on_device);
  // A batch has no result of its own to tell of its end, so until it is waited for it is only reached.
  if (on && launch.first == 0)
    mark_start(ticket, *on, launch.is_batch ? board::Stage::reached : board::Stage::unfinished);
  return ticket;
}

void World::mark_start(Ticket& ticket, const CudaStream& on, board::Stage stage) {
  if (!ticket.series || !ticket.series->queued) return;
  if (!marks_.write(on, ticket.position, stage)) {
    const std::lock_guard lock(mutex_);
    writer_.set_flag(ticket.position, board::RecordStatus::kStartMarked, false);
  } else if (stage == board::Stage::unfinished) {
    ticket.marked_on = on;
  }
}

std::optional<DeviceMarks::Token> World::token_for_result(const Ticket& ticket) const {
  return has_watchdogs_.load() ? std::optional(marks_.token_for(ticket.position)) : std::nullopt;
}

bool World::mark_end(const Ticket& ticket) {
  return marks_.write(*ticket.marked_on, ticket.position, board::Stage::finished);
}

bool World::is_sent(const CallSpec& call, Group& group, SeriesState& collectives,
                    const std::optional<CudaStream>& on) {
  if (!collectives.queued) return true;
  if (is_estimating_time || keep_if_captured(call, group, on)) return false;
  if (collectives.backend == "xccl" || !call.is_skipped_by_nccl()) return true;
  collectives.slot->skipped_by.store(host_->caller(writer_).stack);
  collectives.slot->skipped_at.store(collectives.slot->calls.load() + 1);
  return false;
}

// A call made straight on the backend bypasses the tap, and leaves this rank's numbers behind its peers'.
// Returns whether the backend has a count. One that we do not know is not asked, as it may be Python's.
bool World::compare_with_backends_count(const CallSpec& call, Group& group, SeriesState& collectives) {
  if (!collectives.judged || collectives.keeps_no_count || call.captured_at) return false;
  const auto count = host_->backends_count(call.group, call.device);
  if (!count) {
    collectives.keeps_no_count = group.series_by_device.contains(host_->type_name(call.device));
    return false;
  }
  if (collectives.calls_in_backend == 0 && collectives.backend_count && count > collectives.backend_count)
    give_up_on(group, Unchecked::unseen_calls);
  ++collectives.calls_in_backend;
  return true;
}

bool World::may_be_refused(const CallSpec& call, const Group& group, const SeriesState& series) {
  return (series.queued ? call.is_refused_by_nccl : call.is_refused_by_gloo) ||
         !group.series_by_device.contains(host_->type_name(call.device));
}

// Most mismatches show the first time that a line runs, so that is worth a round trip to the other hosts.
bool World::needs_strict_check(const CallSpec& call, const board::Record& record, SeriesState& series) {
  // Where sizes follow the data, every call would be new.
  constexpr std::size_t kMostOfALine = 16;
  if (board_.has(board::BoardHeader::kStrict)) return true;
  if (!board_.has(board::BoardHeader::kChecksNewCalls)) return false;
  std::vector<std::uint64_t>& known = series.calls_by_stack[record.stack];
  if (known.size() == kMostOfALine) return false;
  std::uint64_t digest = extend_running_hash(call.signature.memory_order, record.signature);
  digest = mix(digest, static_cast<std::uint64_t>(call.signature.dtype));
  for (const auto* parts : {&call.sends, &call.receives}) {
    for (const std::int64_t part : *parts) digest = mix(digest, static_cast<std::uint64_t>(part));
  }
  if (std::find(known.begin(), known.end(), digest) != known.end()) return false;
  known.push_back(digest);
  return true;
}

// Without this, two threads can pass our check in one order and reach the backend in the other.
void World::let_earlier_call_go_first(SeriesState& series, std::unique_lock<std::mutex>& lock) {
  const auto& earlier = series.being_sent;
  for (bool has_waited = false; earlier && earlier->thread != this_thread_slot().id; has_waited = true) {
    if (!series.keeps_order_of_threads || series.slot == nullptr || !series.refusal.empty()) return;
    if (!earlier->is_held && os::now() > earlier->since + kLongestHandOver) {
      // That call may need this thread to go on, and a job should pay for that only once.
      series.keeps_order_of_threads = !has_waited;
      return;
    }
    lock.unlock();
    std::this_thread::sleep_for(50us);
    lock.lock();
  }
}

World::Ticket World::record(const CallSpec& call, const std::optional<CudaStream>& on, Launch& launch) {
  Ticket ticket;
  std::unique_lock lock(mutex_);
  const auto found = groups_.find(call.group);
  Group* group = found != groups_.end() ? found->second.get() : nullptr;
  const Signature& signature = call.signature;
  if (group != nullptr && signature.root >= kNoRoot && signature.root < std::ssize(*group->members))
    ticket.series = collectives_for(call, *group);
  if (ticket.series && compare_with_backends_count(call, *group, *ticket.series))
    ticket.counted = ticket.series;
  if (ticket.series && !is_sent(call, *group, *ticket.series, on)) return {.counted = ticket.counted};
  if (ticket.series && is_point_to_point(signature.op))
    ticket.series = channel_for(call, *group, *ticket.series);
  if (ticket.series) let_earlier_call_go_first(*ticket.series, lock);
  // Meanwhile, another thread may have destroyed the group.
  if (!ticket.series || ticket.series->slot == nullptr) {
    area().unchecked.fetch_add(1, std::memory_order_relaxed);
    return {.counted = ticket.counted};
  }
  SeriesState& series = *ticket.series;
  // Between hosts, the call that could not pair may have been sent before anyone knew.
  if (holds_ && board_.has(board::BoardHeader::kReported) &&
      board_.header().refused_series.load() == series.key && series.refusal.empty()) {
    series.refusal = "lockstep: the ranks of group \"" + series.label +
                     "\" are out of step, so this call was not sent. See Lockstep's report for the cause.";
  }
  if (!series.refusal.empty()) throw OutOfStep(series.refusal);

  const Ranks& members = *group->members;
  const Caller caller = host_->caller(writer_);
  board::Record& record = ticket.record;
  record.signature = signature;
  record.signature.intent = caller.intent;
  if (signature.root != kNoRoot) record.signature.root = members[static_cast<std::size_t>(signature.root)];
  record.time = os::now().count();
  record.stack = caller.stack;
  if (call.captured_at) {
    const auto [joined, is_new] = replay_stacks_.try_emplace({caller.stack, *call.captured_at});
    if (is_new) joined->second = writer_.join_stacks(caller.stack, *call.captured_at);
    record.stack = joined->second;
  }
  record.handling = caller.handling;
  record.in_backward = caller.in_backward;
  record.training = area().training.load(std::memory_order_relaxed);
  const ThreadSlot thread = this_thread_slot();
  record.thread = (thread.index + 1) & 0x7fU;
  if (series.queued) record.queue = host_->current_queue(call.device);
  // Elsewhere, tensors that are sent together are sent as one, and only their total matters.
  if (!series.queued && call.coalesced) record.signature.shares_digest = 0;

  bool malformed =
      call.malformed || (call.implied_group_size != 0 && call.implied_group_size != members.size());
  if (signature.op == Op::all_to_all && !describe_exchange(call, members.size(), record)) malformed = true;
  ticket.hash_before = series.running_hash;
  if (!is_point_to_point(signature.op)) {
    series.running_hash = record.running_hash = extend_running_hash(series.running_hash, record.signature);
  }

  board::RecordStatus status;
  if (series.queued) {
    status = status_on_queue(call, on.has_value(), launch);
    status.flags |=
        timing_flags(call, record, series.slot->calls.load(std::memory_order_relaxed), on.has_value());
    ticket.is_timed_on_device = (status.flags & board::RecordStatus::kTimedOnDevice) != 0;
  } else if (!call.synchronous) {
    ticket.needs_completion_time = series.judged && call.device.type == 0 && !is_point_to_point(signature.op);
  }
  ticket.position = writer_.publish(*series.slot, record, status);
  recorded_calls_.store(recorded_calls() + 1, std::memory_order_relaxed);
  if (record.in_backward) {
    steps_.note_call_in_backward();
  } else if (signature.op == Op::all_reduce && signature.count <= kMostMetricElements && is_probing()) {
    note_small_reduction(record, series);
  }
  device_ = call.device;
  mark_wait(series.key, record.sequence, Duration(record.time), signature.op == Op::monitored_barrier);

  if (!series.judged || !series.slot->is_reliable_at(record.sequence)) {
    if (series.backend != "fake")
      note_unchecked(series.judged ? series.why_unchecked : Unchecked::unknown_backend, series.label);
    return ticket;
  }
  series.being_sent = {thread.id, ticket.position, Duration(record.time)};
  if (const auto dispute = series.peer_check.look(record)) {
    ticket.disputed = true;
    if (holds_ && !malformed && !dispute->refused_alike && !may_be_refused(call, *group, series))
      hold(ticket, lock, std::nullopt);
  } else if (!series.peer_check.sees_all_members() && !malformed &&
             needs_strict_check(call, record, series) && !may_be_refused(call, *group, series)) {
    const board::StrictCheck strict_check = board::ask_for_strict_check(board_, area(), ticket.position);
    if (!strict_check.is_answered) area().unchecked.fetch_add(1, std::memory_order_relaxed);
    series.being_sent->since = os::now();
    if (strict_check.objection) hold(ticket, lock, strict_check.objection);
  }
  return ticket;
}

board::RecordStatus World::status_on_queue(const CallSpec& call, bool can_mark, Launch& launch) {
  using Status = board::RecordStatus;
  if (const auto batch = batches_.find(call.group); batch != batches_.end() && !call.captured_at)
    launch = {batch->second.position, true};
  // A batch that is longer than the ring has lost its first call.
  const board::Position back = launch.first == 0 ? 0 : area().written.load() + 1 - launch.first;
  Status status{.batch_before = static_cast<std::uint16_t>(std::min<board::Position>(back, board::kRecords))};
  if (launch.is_batch) status.flags |= Status::kBatched;
  if (call.captured_at) status.flags |= Status::kReplayed;
  if (!call.synchronous) status.flags |= Status::kOnBackendQueue;
  // Set beforehand, for the thread may block in writing the mark, or in the call.
  if (can_mark && launch.first == 0) status.flags |= Status::kStartMarked;
  if (call.synchronous || launch.is_batch) status.flags |= Status::kEndMarked;
  return status;
}

bool World::describe_exchange(const CallSpec& call, std::size_t size, board::Record& record) {
  const auto members = static_cast<std::int64_t>(size);
  record.detail = board::Record::kEven + static_cast<std::uint64_t>(call.received);
  const auto fits = [&](const std::vector<std::int64_t>& parts, std::int64_t total) {
    return parts.empty() ? total % members == 0 : parts.size() == size;
  };
  if (call.malformed || !fits(call.sends, call.signature.count) || !fits(call.receives, call.received)) {
    record.signature.count = kUnknownCount;
    return false;
  }
  if (call.sends.empty() && call.receives.empty()) return true;
  const auto spelt_out = [&](const std::vector<std::int64_t>& parts, std::int64_t total) {
    return parts.empty() ? std::vector(size, total / members) : parts;
  };
  record.detail = writer_.write_splits(spelt_out(call.sends, call.signature.count),
                                       spelt_out(call.receives, call.received));
  return true;
}

// Throwing at once would let the launcher kill the ranks that have yet to call, and the peer's call may
// still be withdrawn. So wait for the monitor's report, and keep looking. Another host's `objection` cannot
// be looked at again, so without a report it is taken to have been withdrawn.
void World::hold(Ticket& ticket, std::unique_lock<std::mutex>& lock,
                 const std::optional<board::Dispute>& objection) {
  SeriesState& series = *ticket.series;
  writer_.set_state(ticket.position, CallState::held);
  area().disputes.fetch_add(1);
  series.being_sent->is_held = true;
  const Duration deadline = os::now() + kLongestHold;
  for (Duration pause = 50us;; pause = std::min<Duration>(2 * pause, 10ms)) {
    lock.unlock();
    std::this_thread::sleep_for(pause);
    lock.lock();
    const auto dispute = objection ? objection : series.peer_check.look(ticket.record);
    if (!dispute || dispute->refused_alike || board_.has(board::BoardHeader::kDisabled)) break;
    if (objection && os::now() > deadline) break;
    if (board_.has(board::BoardHeader::kReported) || os::now() > deadline) {
      mark_wait(0, 0, {});
      series.refusal = explain_refusal(rank_, ticket.record, *dispute, series.label);
      throw OutOfStep(series.refusal);
    }
  }
  area().disputes.fetch_sub(1);
  series.being_sent = {this_thread_slot().id, ticket.position, os::now()};
  writer_.set_state(ticket.position, CallState::entered);
}

void World::leave(const CallSpec& call, const Ticket& ticket, CallState state, Handle work,
                  bool is_end_marked) {
  const bool is_timed = ticket.is_timed_on_device && state == CallState::sent;
  if (is_timed && call.synchronous && ticket.marked_on)
    marks_.write_wait(*ticket.marked_on, ticket.position, DeviceClock::Edge::wait_ended);
  const std::lock_guard lock(mutex_);
  if (work != 0) note_for(work) = {};
  if (SeriesState* counted = ticket.counted.get()) {
    --counted->calls_in_backend;
    counted->backend_count = std::max(counted->backend_count, host_->backends_count(call.group, call.device));
    // The end of a batch may count as a call too, and torch's C++ ends batches of sends out of our sight.
    if (counted->queued && (is_point_to_point(call.signature.op) || batches_.contains(call.group)))
      counted->backend_count.reset();
  }
  if (!ticket.series) return;
  mark_wait(0, 0, {});
  SeriesState& series = *ticket.series;
  if (series.being_sent && series.being_sent->position == ticket.position) series.being_sent.reset();
  if (series.slot == nullptr) return;
  if (state == CallState::withdrawn) {
    writer_.withdraw(*series.slot, ticket.record.sequence, ticket.position);
    series.running_hash = ticket.hash_before;
    return;
  }
  writer_.set_state(ticket.position, state);
  if (ticket.marked_on && state == CallState::sent)
    writer_.set_flag(ticket.position, board::RecordStatus::kEndMarked, is_end_marked);
  if (ticket.disputed && series.peer_check.look(ticket.record)) area().disputes.fetch_add(1);
  // A script that survives a failed call may rightly be at another number than its peers.
  if (state == CallState::failed) series.slot->distrust_from(ticket.record.sequence + 1);
  if (series.queued && call.synchronous) writer_.set_awaited(ticket.position, ticket.record.queue);
  WorkNote note{work,        series.key,    ticket.record.sequence,       ticket.position,
                call.device, series.queued, is_barrier(call.signature.op)};
  note.is_timed_on_device = is_timed && !(call.synchronous && ticket.marked_on);
  if (series.queued) unseen_wait_ = {ticket.position, call.device, true, note.is_timed_on_device};
  if (const auto batch = batches_.find(call.group);
      batch != batches_.end() && series.queued && !call.captured_at) {
    if (batch->second.queued) {
      batch->second.rest_of_batch.push_back(ticket.position);
    } else {
      batch->second = note;
      batch->second.awaits_marks = true;
    }
  }
  if (work != 0) note_for(work) = std::move(note);
}

void World::forget_backends_count(Handle group) {
  const auto found = groups_.find(group);
  if (found == groups_.end()) return;
  for (const auto& series : found->second->all_series) series->backend_count.reset();
}

void World::begin_batch(Handle group) {
  const std::lock_guard lock(mutex_);
  batches_[group] = {};
  forget_backends_count(group);
}

void World::end_batch(Handle group, Handle work) {
  const std::lock_guard lock(mutex_);
  auto batch = batches_.extract(group);
  forget_backends_count(group);
  if (work == 0) return;
  const bool has_calls = batch && batch.mapped().queued;
  note_for(work) = has_calls ? std::move(batch.mapped()) : WorkNote{};
  if (has_calls) note_for(work).work = work;
}

Caller World::caller() {
  const std::lock_guard lock(mutex_);
  return host_->caller(writer_);
}

bool World::write_info(board::InfoKind kind, std::string_view text) {
  const std::lock_guard lock(mutex_);
  return writer_.write_info(kind, text);
}

Device World::device() {
  const std::lock_guard lock(mutex_);
  return device_;
}

}  // namespace lockstep::tap
