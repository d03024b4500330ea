#include "monitor/monitor.h"

#include <fmt/chrono.h>

#include <algorithm>
#include <csignal>
#include <thread>

#include "attach/rendezvous.h"
#include "diagnose/diagnose.h"
#include "diagnose/recurrence.h"
#include "diagnose/status.h"
#include "monitor/view/link_plan.h"
#include "monitor/view/strict.h"
#include "os/clock.h"
#include "os/environment.h"

namespace lockstep::monitor {
namespace {

using namespace std::chrono_literals;
using Kind = link::Announcement::Kind;

constexpr Duration kTick = 100ms;

bool is_single_host(int world_size) {
  if (const auto plan = link_plan_from_environment(); plan && plan->guarded_ranks > plan->local_ranks)
    return false;
  if (const std::string local = os::variable("LOCAL_WORLD_SIZE"); !local.empty())
    return local == std::to_string(world_size);
  const std::string address = os::variable("MASTER_ADDR");
  return address == "localhost" || address == "::1" || address.starts_with("127.");
}

// As by Ctrl-Z, which does not reach the monitor.
bool is_suspended(const Snapshot& snapshot) {
  const auto is_stopped = [](const Rank& rank) { return rank.activity == Activity::stopped; };
  return std::ranges::any_of(snapshot.ranks, is_stopped) &&
         std::ranges::all_of(snapshot.ranks, [&](const Rank& rank) {
           return is_stopped(rank) || rank.exit_state.process_gone;
         });
}

std::string time_of_day() {
  return fmt::format("{:%H:%M:%S}", fmt::localtime(std::time(nullptr)));
}

}  // namespace

Monitor::Monitor(board::Board& board, int starter)
    : board_(board),
      settings_(attach::settings_from_environment()),
      output_(starter, settings_.on_finding),
      files_(settings_),
      unchecked_watch_(output_, settings_.required),
      observer_(board, is_single_host(board.world_size())),
      straggler_watch_(settings_, observer_, output_),
      situation_{.stall_threshold = settings_.stall_threshold(),
                 .idle_limit = settings_.idle_limit,
                 .holds_calls = settings_.ends_job} {
  board.header().stall_warning = settings_.stall_warning.count();
  const std::optional<LinkPlan> plan = link_plan_from_environment();
  if (plan && settings_.strict) board.set(board::BoardHeader::kStrict);
  // Now, as the rank that started this process may make its first call before there is a view.
  if (plan && plan->is_for_several_hosts()) require_checks_of_new_calls(board, situation_.holds_calls);
  if (const std::optional<int> pid =
          settings_.status_if_no_retry ? torchrun_with_restarts_left() : std::nullopt)
    restarter_.emplace(*pid, os::status_of_process(*pid).value_or(os::TaskStatus{}).start_ticks);
  // A job has a startup board first, and should hear this once.
  if (attach::is_startup_board(board.path())) settings_.summary.clear();
  if (attach::is_startup_board(board.path()) || !os::variable("LOCKSTEP_RUN").empty()) return;
  try {
    // The summary is written at once, which shows whether it can be.
    check_report_paths({.report = settings_.report, .html = settings_.html});
  } catch (const std::runtime_error& error) {
    output_.say(fmt::format("warning: {}; a report would be saved in the temporary folder", error.what()));
  }
  if (settings_.status_if_retry || settings_.status_if_no_retry) {
    output_.say(
        "warning: only `lockstep run` can exit with LOCKSTEP_STATUS_IF_RETRY or LOCKSTEP_STATUS_IF_NO_RETRY, "
        "so this job's status will be its launcher's; use `lockstep explain --retry` on its report");
  }
}

bool Monitor::note_freeze() {
  const Duration gap = freeze_watch_->take_longest_gap();
  if (gap < 2s) return false;
  situation_.resumed_at = os::now();
  // A host that swaps is away for moments again and again, and its stalls still count.
  if (gap > settings_.stall_threshold() / 4) suspended_until_ = os::now();
  return true;
}

void Monitor::check_job(bool last) {
  SettleTimes settle_times{.for_stall = settings_.stall_threshold(), .idle_limit = settings_.idle_limit};
  if (last) settle_times.for_members = settle_times.for_secondary_errors = {};
  const auto is_past_limit = [&](const Diagnosis& one) {
    const auto limit = limit_for(one).second;
    return limit && one.stalled_for >= *limit;
  };
  // At the end, the calls that differ may lie far back.
  const Snapshot snapshot = job_view_->take_snapshot(last ? JobView::Depth::whole : JobView::Depth::brief);
  if (note_freeze() && !last) return;
  if (is_suspended(snapshot)) suspended_until_ = os::now();
  if (suspended_until_) settle_times.awake_for = os::now() - *suspended_until_;
  std::optional<Diagnosis> found = diagnose(snapshot, settle_times);
  situation_.diagnosed_at = os::now();
  const bool past_limit = found && is_past_limit(*found);
  if (found && found->finding.warning && !past_limit && stall_ && stall_->key == found->stall_key)
    return job_view_->note_all_clear();
  if (found && !last) found = diagnose(job_view_->take_snapshot(JobView::Depth::whole), settle_times);
  if (note_freeze() && !last) return;

  if (!found) {
    job_view_->note_all_clear();
    // A rank that fails to answer once has not thereby recovered.
    if (stall_ && job_view_->has_called_since(stall_->noticed_at)) end_stall();
  } else if (found->finding.warning && !is_past_limit(*found)) {
    warn_of_stall(std::move(*found));
  } else {
    report_fault(std::move(*found));
  }
}

void Monitor::check_training(bool last) {
  if (situation_.has_reported) return;
  TrainingWatch::News news = training_watch_.update(*job_view_, observer_.journal_words(), last);
  for (const Verdict verdict : news.withdrawn) {
    const char* why = verdict == Verdict::diverged     ? "the replicas are equal again"
                      : verdict == Verdict::non_finite ? "the weights are finite again"
                                                       : "the weights are being updated now";
    announce({Kind::warning_withdrawn,
              {{.verdict = verdict}},
              fmt::format("{}, so the warning of {} is withdrawn", why, name_of(verdict))});
  }
  for (Finding& finding : news.warnings) {
    if (settings_.on_warning != attach::Settings::OnWarning::end) {
      announce({Kind::warning, {std::move(finding)}});
      continue;
    }
    Diagnosis diagnosis = Ending::at_once();
    diagnosis.finding = std::move(finding);
    diagnosis.finding.warning = false;
    diagnosis.finding.notes.emplace_back("--on-warning is end, so the job is ended");
    return announce({Kind::fault, std::move(diagnosis)});
  }
}

Finding Monitor::with_warnings(Finding finding) const {
  for (const Finding& warning : warnings_) {
    if (warning.rule != finding.rule)
      finding.warnings.push_back(fmt::format("{}: {}", name_of(warning.verdict), warning.summary));
  }
  return finding;
}

std::string Monitor::save_warnings() {
  if (warnings_.empty()) {
    files_.remove();
    output_.retract();
    return "";
  }
  const Finding report = with_warnings(warnings_.front());
  std::string where = files_.keep(report, job_view_->has_other_hosts());
  output_.announce(report, where, false, UserOutput::Length::nothing);
  return where;
}

void Monitor::act_on_warning(const link::Announcement& announcement, bool is_printer) {
  const Finding& finding = announcement.diagnosis.finding;
  if (announcement.kind == Kind::warning) {
    warnings_.push_back(finding);
    const std::string where = save_warnings();
    const std::string ending = fmt::format(
        "the job goes on; {}{}", warnings_.size() > 1 ? "listed in the first warning, " : "", where);
    output_.announce(finding, ending, false,
                     is_printer ? UserOutput::Length::full : UserOutput::Length::line);
    return;
  }
  std::erase_if(warnings_, [&](const Finding& one) { return one.verdict == finding.verdict; });
  save_warnings();
  output_.say(announcement.words);
}

std::pair<const char*, std::optional<Duration>> Monitor::limit_for(const Diagnosis& stall) const {
  if (stall.stall_kind == Diagnosis::StallKind::all_asleep) return {"--idle-limit", settings_.idle_limit};
  return {"--stall-limit", settings_.stall_limit};
}

void Monitor::report_fault(Diagnosis diagnosis) {
  if (std::exchange(diagnosis.finding.warning, false)) {
    diagnosis.finding.notes.push_back(
        fmt::format("that is past {}, so the job is ended", limit_for(diagnosis).first));
  } else if (diagnosis.stall_kind == Diagnosis::StallKind::backend_gave_up && stall_ && stall_->cycle &&
             !job_view_->has_called_since(stall_->noticed_at)) {
    // Once a rank has timed out the cycle is gone, and those still in it would look late.
    diagnosis.finding = stall_->cycle->finding;
    diagnosis.finding.warning = false;
    diagnosis.finding.notes.emplace_back("no thread did, and the backend gave up waiting");
  }
  announce({Kind::fault, std::move(diagnosis)});
}

void Monitor::warn_of_stall(Diagnosis diagnosis) {
  if (stall_ && stall_->key == diagnosis.stall_key) return;
  if (stall_) end_stall();
  const bool is_new = announced_stalls_.insert(diagnosis.stall_key).second;
  stall_ = {diagnosis.stall_key, os::now() - diagnosis.stalled_for, os::now(), is_new};
  if (diagnosis.stall_kind == Diagnosis::StallKind::likely_cycle) stall_->cycle = diagnosis;
  const auto [option, limit] = limit_for(diagnosis);
  diagnosis.finding.notes.push_back(
      fmt::format("as of {}; the job goes on, {}", time_of_day(),
                  limit ? "until the wait has lasted " + name_duration(*limit)
                        : fmt::format("and Lockstep would end it only under {}", option)));
  announce({is_new ? Kind::stall : Kind::known_stall, std::move(diagnosis)});
}

void Monitor::end_stall() {
  const std::string words = fmt::format("the job resumed at {}, after about {} in {}", time_of_day(),
                                        name_duration(os::now() - stall_->since), stall_->key);
  announce({.kind = Kind::resumed, .words = stall_->announced ? words : ""});
  stall_.reset();
}

void Monitor::hand_back_stall() {
  const char* words = "the monitors are back in touch, so the warning above is withdrawn";
  act_on({.kind = Kind::resumed, .words = stall_->announced ? words : ""}, true);
  stall_.reset();
}

void Monitor::announce(link::Announcement announcement) {
  if (announcement.kind == Kind::fault) {
    Diagnosis& diagnosis = announcement.diagnosis;
    diagnosis.repeats = weigh_recurrence(diagnosis.finding, files_.of_earlier_attempts());
    diagnosis.finding.stragglers = straggler_watch_.stragglers();
  }
  const bool is_printer = job_view_->share(announcement);
  act_on(announcement, is_printer);
}

void Monitor::act_on(const link::Announcement& announcement, bool is_printer) {
  const Diagnosis& diagnosis = announcement.diagnosis;
  const Finding finding = with_warnings(diagnosis.finding);
  if (announcement.kind == Kind::resumed || announcement.kind == Kind::withdrawn) {
    if (announcement.kind == Kind::resumed && situation_.has_reported) return;
    files_.remove();
    if (!announcement.words.empty() || !warnings_.empty()) save_warnings();
    if (announcement.words.empty()) return;
    if (is_printer || announcement.kind == Kind::withdrawn) output_.say(announcement.words);
    return;
  }
  if (announcement.kind == Kind::release && ending_ && diagnosis.release)
    ending_->release(*diagnosis.release);
  if (situation_.has_reported || announcement.kind == Kind::release) return;
  if (announcement.kind >= Kind::warning) return act_on_warning(announcement, is_printer);
  // A stall is saved each time, for a scheduler may kill the job without notice.
  const std::string where = files_.save(finding, job_view_->has_other_hosts());
  if (announcement.kind == Kind::stall && is_printer)
    output_.announce(finding, where + " until the job resumes", false);
  if (announcement.kind != Kind::fault) return;
  const bool is_asked_for = is_silent(finding.verdict) && diagnosis.stalled_for > Duration{};

  output_.announce(
      finding, is_printer ? where : fmt::format("in full on {}, and {}", announcement.printing_host, where),
      (is_out_of_step(finding.verdict) || is_asked_for) && settings_.ends_job,
      is_printer ? UserOutput::Length::full : UserOutput::Length::line);
  if (diagnosis.disputed) board_.header().refused_series.store(diagnosis.disputed->key);
  board_.set(board::BoardHeader::kReported);
  stall_.reset();
  situation_.has_reported = true;
  situation_.may_retract = !diagnosis.calls_disagree && !is_asked_for;
  has_fault_repeated_ = diagnosis.repeats;
  if (settings_.ends_job) ending_.emplace(diagnosis, settings_, observer_, *job_view_, output_);
}

void Monitor::tell_of_unchecked_calls(bool is_last) {
  if (situation_.has_reported || !unchecked_watch_.update(*job_view_, is_last)) return;
  situation_.has_reported = true;
  ending_.emplace(Ending::at_once(), settings_, observer_, *job_view_, output_);
}

void Monitor::conclude() {
  check_training(true);
  if (!situation_.has_reported) check_job(true);
  const Snapshot snapshot = job_view_->take_snapshot(JobView::Depth::exit_states);
  const bool all_succeeded = std::ranges::all_of(snapshot.ranks, [](const Rank& rank) {
    return rank.exit_state.kind == ExitState::Kind::finished && rank.exit_state.status == 0;
  });
  if (!all_succeeded) return;
  if (!situation_.has_reported) output_.recall_earlier_attempts();
  if (stall_) end_stall();
  // A queued call is dropped without a word when its process exits, so there success proves nothing.
  const bool calls_fail_loudly = std::ranges::none_of(snapshot.all_series, &CallSeries::queued);
  if (situation_.may_retract && calls_fail_loudly && snapshot.silent_hosts.empty() &&
      !(ending_ && ending_->has_intervened())) {
    announce({.kind = Kind::withdrawn,
              .words = "every rank went on to finish without an error, so the report above is withdrawn"});
  }
}

void Monitor::sum_up() {
  if (!job_view_->is_diagnosing()) return;
  straggler_watch_.look(*job_view_);
  straggler_watch_.write_summary();
  if (settings_.html.empty() || situation_.has_reported || stall_ || !warnings_.empty()) return;
  if (const std::optional<Finding> finding = straggler_watch_.finding())
    output_.say(fmt::format("{}; {}", finding->summary, files_.keep_page(*finding, false)));
}

void Monitor::answer_status_requests() {
  if (!job_view_->is_diagnosing() || !job_view_->is_status_due()) return;
  // What a thread is doing shows only between two snapshots.
  job_view_->take_snapshot(JobView::Depth::with_stacks);
  std::this_thread::sleep_for(250ms);
  JobStatus status =
      summarise(job_view_->take_snapshot(JobView::Depth::whole),
                {.for_stall = situation_.stall_threshold, .idle_limit = situation_.idle_limit});
  if (!job_view_->awaits_hosts()) straggler_watch_.look(*job_view_);
  straggler_watch_.add_to(status);
  for (const Finding& warning : warnings_) status.warnings.emplace_back(warning.verdict, warning.summary);
  job_view_->answer(status);
}

// Only once the ranks have gone, as torchrun would pass the signal on to one that is saving.
void Monitor::stop_restarts() {
  if (!has_fault_repeated_ || !restarter_ || !observer_.have_all_left() ||
      std::ranges::none_of(observer_.ranks(), [](const auto& entry) { return entry.second.troubled; }))
    return;
  output_.say(
      "the fault has repeated and --status-if-no-retry is set, so torchrun gets SIGTERM in place of another "
      "restart");
  restarter_->send(SIGTERM);
  restarter_.reset();
}

void Monitor::hand_over_stderr() {
  const auto& ranks = observer_.ranks();
  const auto live = std::ranges::find_if(ranks, [](const auto& entry) { return entry.second.is_present(); });
  for (const auto& [rank, watched] : ranks) {
    if (watched.process.end() && !watched.troubled && live != ranks.end())
      output_.let_go_of(watched.process.pid(), live->second.process.pid());
  }
}

// Ranks that left on a warning did not fail before the signal that follows it.
void Monitor::note_interruption() {
  std::optional<Duration>& at = situation_.interrupted_at;
  const bool has_one_left =
      std::ranges::any_of(observer_.ranks(), [](const auto& entry) { return !entry.second.is_present(); });
  if (!at || !has_one_left || os::now() - *at > kLongestShutdown) at = os::now();
}

void Monitor::run(int (*take_signal)()) {
  job_view_ = make_job_view(board_, observer_, output_, situation_);
  freeze_watch_.emplace();
  const auto catch_up = [&] {
    note_freeze();
    situation_.is_stalled = stall_.has_value();
    job_view_->update();
    observer_.watch_sleep();
    observer_.time_steps();
    output_.finding_command().advance();
    const auto announced = job_view_->take_announcement();
    if (stall_ && (announced || !job_view_->is_diagnosing())) hand_back_stall();
    if (announced) act_on(announced->first, announced->second);
    stop_restarts();
  };
  std::optional<Duration> stop_at;
  for (catch_up(); !job_view_->is_over(); catch_up()) {
    const int signal = take_signal();
    if (signal != 0) note_interruption();
    // A scheduler signals every process of the job; stay to see the ranks out, as they may save first.
    if (!stop_at && (signal == SIGTERM || signal == SIGINT)) stop_at = os::now() + kLongestShutdown;
    if (stop_at && observer_.have_all_left()) stop_at = std::min(*stop_at, os::now() + 3s);
    if ((stop_at && os::now() > *stop_at) || board_.has(board::BoardHeader::kDisabled))
      return output_.finding_command().finish();
    for (const auto& [rank, watched] : observer_.ranks()) output_.include_run_of(watched.process.pid());
    if (output_.heard_interruption()) note_interruption();
    if (auto releasable = ending_ ? ending_->advance() : std::nullopt)
      announce({Kind::release, std::move(*releasable)});
    if (job_view_->is_diagnosing()) check_training(false);
    if (!situation_.has_reported && job_view_->is_diagnosing() && job_view_->is_snapshot_due())
      check_job(false);
    if (job_view_->is_diagnosing() && !situation_.has_reported) straggler_watch_.update(*job_view_);
    answer_status_requests();
    tell_of_unchecked_calls(false);
    hand_over_stderr();
    if (!job_view_->is_over()) observer_.wait(job_view_->needs_short_ticks() ? kTick / 5 : kTick);
  }
  if (output_.heard_interruption() || take_signal() != 0) note_interruption();
  if (job_view_->is_diagnosing()) conclude();
  stop_restarts();
  sum_up();
  tell_of_unchecked_calls(true);
  job_view_->close();
  board_.set(board::BoardHeader::kDisabled);
  board_.remove_file();
  output_.finding_command().finish();
}

}  // namespace lockstep::monitor
