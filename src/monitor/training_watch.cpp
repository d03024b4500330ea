#include "monitor/training_watch.h"

#include <algorithm>
#include <utility>

#include "diagnose/diagnose.h"
#include "os/clock.h"

namespace lockstep::monitor {

TrainingWatch::News TrainingWatch::update(JobView& job_view, std::uint64_t journal_words, bool is_last) {
  using namespace std::chrono_literals;
  using Detail = TrainingRecord::Detail;
  if (job_view.awaits_hosts() && !is_last) return {};
  const Duration now = os::now();
  const bool has_host_ended =
      job_view.ended_hosts() != std::exchange(ended_hosts_seen_, job_view.ended_hosts());
  const bool has_news = journal_words != words_seen_;
  if (journal_words == 0 ||
      !(is_last || has_host_ended || ((has_news || is_follow_up_due_) && now >= next_look_at_)))
    return {};
  words_seen_ = journal_words;
  // Other hosts may be a moment behind this one.
  is_follow_up_due_ = has_news;
  if (!began_at_) began_at_ = now;
  next_look_at_ = now + std::clamp<Duration>((now - *began_at_) / 16, 300ms, 10s);

  const auto take = [&](Detail detail) {
    Snapshot snapshot = job_view.take_training_snapshot(detail);
    snapshot.coverage.is_final = std::ranges::all_of(
        snapshot.ranks, [](const Rank& rank) { return rank.exit_state.kind != ExitState::Kind::running; });
    return snapshot;
  };
  News news;
  const Suspicions suspicions = suspect_training(take(Detail::summary));
  for (const Verdict verdict : suspicions.over) {
    if (standing_.erase(verdict) > 0) news.withdrawn.push_back(verdict);
  }
  bool needs_full_look = false;
  for (const Symptom symptom : suspicions.symptoms) {
    Doubt& doubt = doubts_[symptom];
    if (told_.contains(symptom) || (now < doubt.next_look_at && !is_last && !has_host_ended)) continue;
    needs_full_look = true;
    doubt.interval = std::clamp<Duration>(2 * doubt.interval, 300ms, 40s);
    doubt.next_look_at = now + doubt.interval;
  }
  if (!needs_full_look) return news;
  for (Warning& warning : diagnose_training(take(Detail::full))) {
    if (!told_.insert(warning.symptom).second) continue;
    standing_.insert(warning.finding.verdict);
    news.warnings.push_back(std::move(warning.finding));
  }
  return news;
}

}  // namespace lockstep::monitor
