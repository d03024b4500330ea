#include "monitor/observe/observer.h"

#include <fmt/chrono.h>
#include <poll.h>
#include <sys/wait.h>

#include <algorithm>
#include <set>

#include "monitor/observe/call_reader.h"
#include "os/clock.h"
#include "source/source.h"

namespace lockstep::monitor {
namespace {

using namespace std::chrono_literals;

ExitState exit_state_of(const Observer::WatchedRank& watched, const LastWords& words) {
  const auto& end = watched.process.end();
  ExitState exit_state{
      .process_gone = end.has_value(), .exception = words.exception, .stack = words.exit_stack};
  if (words.moved_on)
    return {.kind = ExitState::Kind::finished, .process_gone = true, .time = watched.changed_at};

  std::optional<int> status;
  if (const int noted = watched.area->exit_status.load()) status = noted - 1;
  if (end && end->wait_status && WIFEXITED(*end->wait_status)) status = WEXITSTATUS(*end->wait_status);
  const int signal =
      end && end->wait_status && WIFSIGNALED(*end->wait_status) ? WTERMSIG(*end->wait_status) : 0;
  const Duration ended_at = words.finished_at.value_or(end ? end->time : watched.changed_at);

  // A launcher kills ranks that are still on their way out, which says nothing of how they did.
  const bool cut_short =
      end && !status && words.finished_at && (signal == SIGTERM || signal == SIGKILL || signal == 0);
  if (words.raised || (words.exception && (status.value_or(0) != 0 || cut_short))) {
    exit_state.kind = ExitState::Kind::raised;
    exit_state.time = words.failing_at.value_or(ended_at);
  } else if (status || cut_short || (!end && words.finished_at && words.exit_stack == 0)) {
    exit_state.kind = ExitState::Kind::finished;
    exit_state.status = status.value_or(0);
    exit_state.may_go_on = words.may_go_on && !status && !end;
    exit_state.time = ended_at;
  } else if (end) {
    exit_state.kind = ExitState::Kind::killed;
    exit_state.signal = signal;
    exit_state.out_of_memory = end->out_of_memory;
    exit_state.time = end->time;
  }
  return exit_state;
}

bool is_in_debugger(const Stack& stack) {
  return std::ranges::any_of(stack, [](const Frame& frame) {
    return (frame.file.ends_with("/pdb.py") && frame.function == "interaction") ||
           frame.function == "do_wait_suspend";
  });
}

}  // namespace

void Observer::update() {
  const Duration now = os::now();
  oom_.update();
  if (const std::uint32_t arrivals = board_.header().arrivals.load(); arrivals != arrivals_) {
    arrivals_ = arrivals;
    for (int rank = 0; rank < board_.world_size(); ++rank) {
      board::RankArea* area = board_.area(rank);
      if (area != nullptr && !ranks_.contains(rank))
        ranks_.emplace(rank, WatchedRank{area, RankProcess(area->pid, area->start_ticks)});
    }
  }
  for (auto& [rank, watched] : ranks_) {
    for (const auto& [reason, note] : board::read_unchecked_notes(*watched.area)) {
      if (unchecked_.contains(reason)) continue;
      const std::string group(note->group.begin(), std::ranges::find(note->group, '\0'));
      unchecked_[reason] = describe(reason, rank, group, board::read_stack(*watched.area, note->stack));
    }
    watched.training.update(watched.area->journal);
    if (!watched.is_present()) continue;
    if (watched.area->lingers.load()) watched.process.take_as_ended();
    watched.process.check_alive(oom_);
    const board::RankArea& area = *watched.area;
    if (const board::Position written = area.written.load();
        written != watched.written || watched.called_at == Duration{}) {
      watched.written = written;
      watched.called_at = now;
      watched.still_since.clear();
    }
    const std::uint64_t version = board::info_version(area, board::InfoKind::exit_state);
    const std::uint32_t disputes = area.disputes.load();
    if (version == watched.exit_state_version && disputes == watched.disputes && !watched.process.end())
      continue;
    watched.exit_state_version = version;
    watched.disputes = disputes;
    watched.changed_at = now;
    Snapshot scratch;
    StackTable stacks(scratch);
    const LastWords words = read_last_words(area, stacks);
    const ExitState exit_state = exit_state_of(watched, words);
    watched.moved_on = words.moved_on;
    watched.finishing = words.finished_at.has_value();
    watched.troubled = exit_state.exception || exit_state.kind == ExitState::Kind::raised ||
                       exit_state.kind == ExitState::Kind::killed || exit_state.status != 0;
  }
}

void Observer::watch_sleep() {
  for (auto& [rank, watched] : ranks_) {
    if (!watched.is_present()) continue;
    const Duration since =
        watched.sleep.update(watched.process.pid(), watched.process.children(), watched.called_at);
    if (watched.area->asleep_since.load() != since.count()) watched.area->asleep_since.store(since.count());
  }
}

bool Observer::WatchedRank::may_be_waiting() const {
  const auto is_waiting = [](const board::ThreadCell& cell) {
    const auto mark = board::read_wait(cell);
    return mark && mark->since != 0;
  };
  // DDP waits out of sight, and so does a device.
  const auto last = board::read_entry(*area, written);
  const OnDevice state =
      last ? board::read_on_device(*area, *last, area->device.seen_at.load()) : OnDevice::unknown;
  if (state == OnDevice::not_reached || state == OnDevice::unfinished) return true;
  return std::ranges::any_of(area->threads, is_waiting) || (last && last->record.in_backward);
}

bool Observer::have_all_left(int expected) const {
  Duration last{};
  for (const auto& [rank, watched] : ranks_) {
    if (watched.is_present()) return false;
    last = std::max(last, watched.changed_at);
  }
  // A rank can end before a slower one has attached.
  return std::ssize(ranks_) >= (single_host_ ? board_.world_size() : expected) || os::now() - last > 2s;
}

void Observer::wait(Duration timeout) const {
  std::vector<pollfd> watches;
  for (const auto& [rank, watched] : ranks_) {
    if (watched.is_present()) watches.push_back({.fd = watched.process.exit_descriptor(), .events = POLLIN});
  }
  ::poll(watches.data(), watches.size(),
         static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(timeout).count()));
}

void Observer::ask_for_stacks() {
  std::map<const WatchedRank*, std::uint64_t> asked;
  for (auto& [rank, watched] : ranks_) {
    watched.request.reset();
    if (!watched.is_present()) continue;
    // Before the request, whose answer is work too.
    watched.process.sample();
    const Activity activity = watched.process.activity();
    if (watched.finishing || is_halted(activity)) continue;
    asked[&watched] = board::info_version(*watched.area, board::InfoKind::threads);
    watched.request = board::send_request(*watched.area);
  }
  // A rank that holds the GIL in C code does not answer.
  for (const Duration deadline = os::now() + 250ms; !asked.empty() && os::now() < deadline;) {
    wait(3ms);
    update();
    std::erase_if(asked, [](const auto& entry) {
      const WatchedRank& watched = *entry.first;
      return !watched.is_present() || watched.finishing ||
             board::info_version(*watched.area, board::InfoKind::threads) >= entry.second + 2;
    });
  }
  asked_at_ = os::now();
}

void Observer::add_threads(WatchedRank& watched, Snapshot& snapshot, StackTable& stacks, Rank& rank,
                           std::vector<int>& ids) {
  ThreadsInfo page = read_threads(*watched.area, stacks);
  watched.process.set_children(std::move(page.children));
  const bool is_answer = watched.request && page.request - *watched.request < UINT32_MAX / 2;
  rank.threads_complete = page.complete && is_answer && os::now() - asked_at_ < 1s && watched.is_present();
  // An answer from before the rank's latest call would show a place that it has long left.
  if (!rank.threads_complete && watched.still_since.empty()) return;
  for (auto& [id, thread] : page.threads) {
    const Stack& stack = snapshot.stacks[thread.stack];
    thread.activity = is_in_debugger(stack) ? Activity::debugged : watched.process.activity_of(id);
    if (rank.threads_complete) {
      auto& [known, since] = watched.still_since[id];
      if (known != stack) std::tie(known, since) = std::pair(stack, asked_at_);
      thread.still_for = asked_at_ - since;
    }
    ids.push_back(id);
    rank.threads.push_back(std::move(thread));
  }
}

// The order matters. Ends and waits are read before counts, so that a rank seen to be gone, or to be
// waiting, cannot have made a call that the counts lack.
Snapshot Observer::snapshot(std::size_t depth) {
  Snapshot snapshot{.now = os::now(),
                    .single_host = single_host_ || std::ssize(ranks_) == board_.world_size()};
  snapshot.job = {.name = board_.job_name(),
                  .time = fmt::format("{:%Y-%m-%dT%H:%M:%SZ}", fmt::gmtime(std::time(nullptr))),
                  .world_size = board_.world_size(),
                  .versions = {{"lockstep", LOCKSTEP_VERSION}}};
  StackTable stacks(snapshot);
  const std::string host = os::node_name();
  std::vector<std::vector<board::WaitMark>> marks;
  std::vector<std::vector<int>> thread_ids;
  for (auto& [number, watched] : ranks_) {
    const LastWords words = read_last_words(*watched.area, stacks);
    Rank& rank = snapshot.ranks.emplace_back(Rank{.rank = number,
                                                  .host = host,
                                                  .pid = watched.process.pid(),
                                                  .activity = watched.process.activity(),
                                                  .data_workers = watched.process.data_workers(),
                                                  .tearing_down = words.tearing_down && watched.is_present(),
                                                  .left_at = words.left_at,
                                                  .exit_state = exit_state_of(watched, words)});
    if (words.may_go_on && words.finished_at) rank.exiting_for = snapshot.now - *words.finished_at;
    if (const std::int64_t since = watched.area->asleep_since.load())
      rank.asleep_for = snapshot.now - Duration(since);
    read_identity(*watched.area, stacks, rank, snapshot.job);
    add_threads(watched, snapshot, stacks, rank, thread_ids.emplace_back());
    marks.emplace_back();
    for (const board::ThreadCell& cell : watched.area->threads) {
      if (const auto mark = board::read_wait(cell); mark && mark->thread != 0) marks.back().push_back(*mark);
    }
  }

  CallReader calls(snapshot, stacks);
  for (Rank& rank : snapshot.ranks) calls.read(*ranks_.at(rank.rank).area, depth, rank);
  distrust_untracked_channels(snapshot);
  for (Rank& rank : snapshot.ranks) {
    rank.has_trained = ranks_.at(rank.rank).area->has_run_backward.load() ||
                       std::ranges::any_of(rank.calls, &Call::in_backward);
  }

  for (std::size_t i = 0; i < snapshot.ranks.size(); ++i) {
    Rank& rank = snapshot.ranks[i];
    for (const board::WaitMark& mark : marks[i]) {
      const auto series = mark.since != 0 ? calls.series_with(mark.series) : std::nullopt;
      const auto index =
          static_cast<std::size_t>(std::ranges::find(thread_ids[i], mark.thread) - thread_ids[i].begin());
      const bool is_listed = index < thread_ids[i].size();
      if (!is_listed && !series) continue;
      Thread& thread = is_listed ? rank.threads[index]
                                 : rank.threads.emplace_back(Thread{.daemon = mark.thread != rank.pid});
      thread.has_communicated = true;
      if (series) thread.wait = {*series, mark.sequence, Duration(mark.since), mark.bounded != 0};
    }
  }
  return snapshot;
}

void Observer::add_source_to(Snapshot& snapshot) {
  std::uint64_t first_start = UINT64_MAX;
  for (const auto& [rank, watched] : ranks_) first_start = std::min(first_start, watched.area->start_ticks);
  machine_code_.look_up(snapshot.stacks);
  if (!ranks_.empty()) add_source(snapshot, os::start_time_of(first_start));
}

Snapshot Observer::full_snapshot(std::size_t depth) {
  Snapshot full = snapshot(depth);
  add_source_to(full);
  return full;
}

Snapshot Observer::training_snapshot(TrainingRecord::Detail detail, std::optional<std::size_t> calls) {
  // All hosts send theirs to one, so in a large job each rank has less room.
  constexpr int kRanksWithAllRoom = 64;
  const bool is_large = board_.world_size() > kRanksWithAllRoom;
  const std::size_t most = is_large ? std::max(8, 256 * kRanksWithAllRoom / board_.world_size()) : 256;
  const bool is_full = detail == TrainingRecord::Detail::full;
  update();
  Snapshot taken = snapshot(calls.value_or(is_full ? most : 0));
  if (detail == TrainingRecord::Detail::timings) {
    move_steps_into(taken);
    return taken;
  }
  StackTable stacks(taken);
  // Two ranks whose weights differ are enough to say which weights, so others on this host leave them out.
  std::map<std::uint64_t, std::set<std::uint64_t>> digests_by_owner;
  for (Rank& rank : taken.ranks) {
    const WatchedRank& watched = ranks_.at(rank.rank);
    TrainingRecord& record = rank.training_record =
        watched.training.record(detail, most, *watched.area, stacks);
    std::map<std::uint64_t, bool> is_needed;
    for (auto check = record.checks.rbegin(); is_large && check != record.checks.rend(); ++check) {
      const auto [entry, is_latest] = is_needed.try_emplace(check->owner);
      std::set<std::uint64_t>& digests = digests_by_owner[check->owner];
      if (is_latest) entry->second = digests.size() < 2 && digests.insert(check->digest).second;
      if (!entry->second) check->tensors.clear();
    }
    if (is_large && std::ranges::none_of(is_needed, [](const auto& entry) { return entry.second; }))
      record.names.clear();
  }
  if (is_full) add_source_to(taken);
  return taken;
}

void Observer::time_steps() {
  for (auto& [rank, watched] : ranks_)
    watched.steps.update(*watched.area, board_.world_size(), !watched.is_present());
}

void Observer::move_steps_into(Snapshot& snapshot) {
  constexpr int kStepsOfAJob = 1 << 17;
  time_steps();
  StackTable stacks(snapshot);
  for (Rank& rank : snapshot.ranks) {
    WatchedRank& watched = ranks_.at(rank.rank);
    rank.step_timings = watched.steps.take(
        static_cast<std::size_t>(std::max(kStepsOfAJob / board_.world_size(), 8)), *watched.area, stacks);
  }
}

std::uint64_t Observer::journal_words() const {
  std::uint64_t words = 0;
  for (const auto& entry : ranks_) words += entry.second.training.words_read();
  return words;
}

}  // namespace lockstep::monitor
