#include "link/spoke.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "link/mailbox.h"
#include "link/merge.h"
#include "link/worker.h"
#include "os/clock.h"

namespace lockstep::link {
namespace {

using namespace std::chrono_literals;

// A bulletin is never read before it was written, so each shows the least by which the hub's clock is ahead.
// Clocks drift, so only the last few minutes count.
class ClockSetting {
 public:
  void observe(Duration hubs_time, Duration asked_at, Duration answered_at) {
    constexpr std::size_t kRemembered = 1000;
    readings_.push_back({hubs_time - answered_at, answered_at - asked_at});
    if (readings_.size() > kRemembered) readings_.pop_front();
  }

  Duration offset() const { return readings_.empty() ? Duration{} : lead() + round_trip() / 2; }
  Duration error() const { return readings_.empty() ? Duration{} : 10ms + round_trip() / 2; }

 private:
  struct Reading {
    Duration lead, round_trip;
  };
  Duration lead() const { return std::ranges::max(readings_, {}, &Reading::lead).lead; }
  Duration round_trip() const { return std::ranges::min(readings_, {}, &Reading::round_trip).round_trip; }

  std::deque<Reading> readings_;
};

}  // namespace

class Spoke::State : public Worker {
 public:
  State(Connect connect, Seal seal, HostId id)
      : connect_(std::move(connect)), seal_(std::move(seal)), id_(id) {}

  // Under the lock.
  Contact contact;
  std::optional<Pulse> pulse;
  std::optional<Detail> unsent_detail;
  bool has_news = false;
  ClockSetting clock;
  std::optional<Announcement> announcement;
  std::optional<JobStatus> status;
  std::optional<Snapshot> hubs_last_detail;

 private:
  void run() override {
    for (Duration heard_at = os::now(); os::now() - heard_at < kLongestLoss;) {
      try {
        return talk(*connect_());
      } catch (const std::exception& error) {
        const auto held = lock();
        contact.failure = error.what();
        heard_at = contact.heard_at.value_or(heard_at);
      }
      if (!rest(1s)) return;
    }
  }

  void talk(Store& store) {
    Mailbox mailbox(store, seal_);
    // Nothing is written until the store has shown that it is this job's.
    while (!read_bulletin(mailbox)) {
      if (!rest(50ms)) return;
    }
    store.append(seal_.alias(keys::kRoll), "\n" + seal_.close_line(keys::kRoll, std::to_string(id_)));
    for (const Duration end = os::now() + 250ms; os::now() < end; std::this_thread::sleep_for(5ms))
      read_bulletin(mailbox);
    do {
      write(mailbox);
      if (const auto bulletin = read_bulletin(mailbox)) fetch_for(mailbox, *bulletin);
    } while (rest(os::now() < alert_until_ ? 25ms : 200ms));
  }

  // Nothing unless it is newer than the last.
  std::optional<Bulletin> read_bulletin(Mailbox& mailbox) {
    const Duration asked_at = os::now();
    std::optional<Bulletin> bulletin = mailbox.get<Bulletin>(keys::kBulletin);
    const auto held = lock();
    // `set` has no answer, but the store takes a connection's commands in order.
    contact.is_all_sent = beat_ > 0 && !has_news;
    if (!bulletin || bulletin->beat <= last_beat_) return std::nullopt;
    last_beat_ = bulletin->beat;
    clock.observe(bulletin->now, asked_at, os::now());
    return bulletin;
  }

  void write(Mailbox& mailbox) {
    auto held = lock();
    if (!pulse) return;
    Pulse latest = *pulse;
    std::optional<Detail> detail = std::exchange(unsent_detail, std::nullopt);
    const bool is_news = std::exchange(has_news, false);
    if (detail) {
      shift_clock(detail->snapshot, clock.offset());
      detail->snapshot.clock_error = clock.error();
    }
    held.unlock();
    if (is_news) alert_until_ = os::now() + 1s;
    if (!is_news && os::now() - beat_at_ < 150ms) return;
    if (detail) {
      const std::uint64_t round = detail->round;
      mailbox.put(keys::detail(id_), encode_to_fit(std::move(*detail)));
      answered_ = round;
    }
    latest.beat = ++beat_;
    latest.answered = answered_;
    beat_at_ = os::now();
    mailbox.put(keys::pulse(id_), encode(latest));
  }

  // What the bulletin speaks of is here before the bulletin is.
  void fetch_for(Mailbox& mailbox, const Bulletin& bulletin) {
    auto held = lock();
    const bool wants_status = pulse && pulse->status_requests > status_requests_served_;
    const std::uint64_t status_requests = pulse ? pulse->status_requests : 0;
    const bool wants_last = bulletin.has_last_detail && !hubs_last_detail && answered_ != Detail::kFinal;
    const bool has_new_status = bulletin.status != contact.bulletin.status;
    held.unlock();
    auto news =
        bulletin.announcement > announced_ ? mailbox.get<Announcement>(keys::kAnnouncement) : std::nullopt;
    auto shown = wants_status && has_new_status ? mailbox.get<JobStatus>(keys::kStatus) : std::nullopt;
    auto last = wants_last ? mailbox.get<Detail>(keys::kHubsLastDetail) : std::nullopt;
    held.lock();
    if (news && news->number > announced_) {
      announced_ = news->number;
      announcement = std::move(news);
    }
    if (shown) {
      status = std::move(shown);
      status_requests_served_ = status_requests;
    }
    if (last) {
      shift_clock(last->snapshot, -clock.offset());
      last->snapshot.clock_error = clock.error();
      hubs_last_detail = std::move(last->snapshot);
    }
    contact.bulletin = bulletin;
    contact.heard_at = os::now();
  }

  Connect connect_;
  Seal seal_;
  HostId id_;
  std::uint64_t beat_ = 0, last_beat_ = 0, answered_ = 0, announced_ = 0, status_requests_served_ = 0;
  Duration beat_at_{}, alert_until_{};
};

Spoke::Spoke(Connect connect, Seal seal, HostId id)
    : state_(std::make_shared<State>(std::move(connect), std::move(seal), id)) {
  Worker::start(state_);
}

Spoke::~Spoke() {
  const auto held = state_->lock();
  state_->stop();
}

Spoke::Contact Spoke::contact() const {
  const auto held = state_->lock();
  return state_->contact;
}

void Spoke::publish(Pulse pulse, bool urgent) {
  const auto held = state_->lock();
  state_->pulse = std::move(pulse);
  if (!urgent) return;
  state_->has_news = true;
  state_->contact.is_all_sent = false;
  state_->wake();
}

void Spoke::answer(std::uint64_t round, Snapshot snapshot) {
  const auto held = state_->lock();
  state_->unsent_detail = {round, std::move(snapshot)};
  state_->has_news = true;
  state_->contact.is_all_sent = false;
  state_->wake();
}

std::optional<Announcement> Spoke::take_announcement() {
  const auto held = state_->lock();
  return std::exchange(state_->announcement, std::nullopt);
}

std::optional<JobStatus> Spoke::take_status() {
  const auto held = state_->lock();
  return std::exchange(state_->status, std::nullopt);
}

std::optional<Snapshot> Spoke::hubs_last_detail() const {
  const auto held = state_->lock();
  return state_->hubs_last_detail;
}

}  // namespace lockstep::link
