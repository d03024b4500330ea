// One file's events. A log may repeat itself for gigabytes, and this keeps each thing once.
#pragma once

#include <map>
#include <unordered_set>

#include "evidence/aftermath.h"
#include "evidence/log_events.h"

namespace lockstep::evidence {

class EventList {
 public:
  static constexpr std::size_t kMostEvents = 1'000'000;

  explicit EventList(std::size_t file) : file_(file) {}

  Event event_of(const Record& record, decltype(Event::what) what) const;

  /// Throws BadInput beyond kMostEvents.
  void add(Event event);
  void add(const Record& record, decltype(Event::what) what) { add(event_of(record, std::move(what))); }

  /// As add, even if its line has given an event already.
  void add_again(Event event) { events_.push_back(std::move(event)); }

  /// An error. One that `follows_previous` takes in the speaker's previous error.
  void add_error(Event event, bool follows_previous);

  /// The speaker's latest error, if it began at most `reach` lines before `line`.
  Event* recent_error(const Speaker& speaker, std::uint64_t line, std::uint64_t reach);

  /// The speaker's latest timeout.
  Timeout* latest_timeout(const Speaker& speaker);

  /// The speaker's latest crash, by its own account.
  Exit* latest_crash(const Speaker& speaker);

  /// Hands them over in order, without the errors that the job seems to have outlived.
  std::vector<Event> finish(std::uint64_t last_line, const Aftermath& aftermath);
  /// The last exception among those.
  const std::optional<Event>& last_outlived() const { return last_outlived_; }

 private:
  bool is_repeat(const Event& event);
  void note_outlived(const Event& event);

  std::size_t file_;
  std::vector<Event> events_;
  std::optional<Event> last_outlived_;
  std::map<Speaker, std::size_t> latest_errors_, latest_timeouts_, latest_crashes_;
  std::unordered_multiset<std::size_t> seen_;
};

}  // namespace lockstep::evidence
