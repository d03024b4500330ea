#include "report/status.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <span>

#include "model/tensor_values.h"
#include "report/content.h"

namespace lockstep {
namespace {

using OrderedJson = nlohmann::ordered_json;
using report::shown;

constexpr std::size_t kColumns = 160;

JobStatus fit_to_show(JobStatus status) {
  status.summary = without_tensor_values(status.summary);
  for (JobStatus::Row& row : status.rows) row.doing = without_tensor_values(row.doing);
  for (std::string& note : status.notes) note = without_tensor_values(note);
  return status;
}

std::string render_row(const JobStatus::Row& row) {
  const double rate = row.calls_per_second;
  std::string text = fmt::format("  {}: {} ({:.{}f} calls/s)\n", name_ranks(row.ranks),
                                 shown(row.doing, kColumns), rate, rate < 10 ? 1 : 0);
  if (!row.frame) return text;
  text += fmt::format("    --> {} in {}", report::place_of(*row.frame), shown(row.frame->function, kColumns));
  const std::size_t indent = row.source.find_first_not_of(" \t");
  if (indent != std::string::npos) text += ": " + shown(row.source.substr(indent), kColumns / 2);
  return text + "\n";
}

std::string render_job(const JobStatus& status) {
  constexpr std::size_t kMostGroups = 8;
  std::string text = fmt::format("{}: {}\n", report::describe_job(status.job), name_of(status.verdict));
  if (!status.summary.empty()) text += fmt::format("  {}\n", shown(status.summary, 2 * kColumns));
  text += "\n";
  for (const JobStatus::Row& row : status.rows) text += render_row(row);
  text += "\n";
  if (const auto& straggler = status.straggler) {
    text += fmt::format("  straggler: rank {}; the others spent {:.0f}% of the last {} waiting for it\n",
                        straggler->rank, 100 * straggler->share, name_duration(straggler->over));
  }
  for (const JobStatus::Group& group :
       std::span(status.groups).first(std::min(kMostGroups, status.groups.size()))) {
    text += fmt::format("  group \"{}\" ({}, {}): timeout {}, {}\n", shown(group.label, kColumns),
                        name_ranks(group.members), shown(group.backend, kColumns),
                        name_duration(group.timeout), shown(group.timeout_origin, kColumns));
  }
  if (status.groups.size() > kMostGroups)
    text += fmt::format("  and {} more groups, which --json lists\n", status.groups.size() - kMostGroups);
  for (const std::string& note : status.notes) text += fmt::format("  note: {}\n", shown(note, 2 * kColumns));
  return text;
}

OrderedJson to_json(const JobStatus& status) {
  OrderedJson job = {{"job", status.job.name},
                     {"program", status.job.program},
                     {"world_size", status.job.world_size},
                     {"time", status.job.time},
                     {"verdict", name_of(status.verdict)},
                     {"summary", status.summary},
                     {"ranks", OrderedJson::array()},
                     {"straggler", nullptr},
                     {"groups", OrderedJson::array()},
                     {"notes", status.notes}};
  for (const JobStatus::Row& row : status.rows) {
    const OrderedJson location = row.frame ? OrderedJson{{"file", row.frame->file},
                                                         {"line", row.frame->line},
                                                         {"function", row.frame->function}}
                                           : OrderedJson();
    job["ranks"].push_back({{"ranks", row.ranks},
                            {"doing", row.doing},
                            {"location", location},
                            {"calls_per_second", row.calls_per_second}});
  }
  if (const auto& straggler = status.straggler) {
    job["straggler"] = {
        {"rank", straggler->rank}, {"share", straggler->share}, {"seconds", in_seconds(straggler->over)}};
  }
  for (const JobStatus::Group& group : status.groups) {
    job["groups"].push_back({{"name", group.label},
                             {"backend", group.backend},
                             {"ranks", group.members},
                             {"timeout_seconds", in_seconds(group.timeout)},
                             {"timeout_origin", group.timeout_origin}});
  }
  return job;
}

}  // namespace

std::string render_status_text(const std::vector<JobStatus>& jobs) {
  std::string text;
  for (const JobStatus& job : jobs) text += (text.empty() ? "" : "\n") + render_job(fit_to_show(job));
  return text;
}

std::string render_status_json(const std::vector<JobStatus>& jobs) {
  OrderedJson all = {{"format", 1}, {"jobs", OrderedJson::array()}};
  for (const JobStatus& job : jobs) all["jobs"].push_back(to_json(fit_to_show(job)));
  return all.dump(-1, ' ', true, OrderedJson::error_handler_t::replace) + "\n";
}

}  // namespace lockstep
