// Steps are radio buttons and the panels follow them through CSS, so the page needs no script, and works
// in the mail and CI viewers that would strip one.
#include "report/lanes.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <optional>

#include "report/content.h"
#include "report/markup.h"

namespace lockstep::report {
namespace {

using Step = Lane::Step;
using Kind = Step::Kind;

constexpr std::size_t kLongestLabel = 32;
constexpr std::array<std::string_view, 6> kClasses = {"gap", "call", "elided", "parting", "fault", "end"};

constexpr std::string_view kChart = R"(<section class="chart">
<h2>Last calls <small>Oldest on the left. Select a call to see its source.</small></h2>
<div class="card"><div class="scroller"><table>
<thead>{}</thead>
<tbody>
{}</tbody></table></div>
<div class="panels" aria-live="polite">
{}</div></div></section>
)";

// Culprits come first: of dozens of lanes, only the first few are in view.
std::vector<const Lane*> in_order(const Finding& finding) {
  std::vector<const Lane*> lanes;
  for (const bool blamed : {true, false}) {
    for (const Lane& lane : finding.lanes) {
      if (has_culprit(lane.ranks, finding.culprits) == blamed) lanes.push_back(&lane);
    }
  }
  return lanes;
}

// The line of the user's code tells apart calls of one kind.
std::string caption_of(const Step& step) {
  std::string caption = step.sequence == 0 ? "" : fmt::format("#{}", step.sequence);
  if (!step.excerpts.empty() && step.excerpts.front().frame.line > 0) {
    caption +=
        fmt::format("{}line {}", caption.empty() ? "" : " &middot; ", step.excerpts.front().frame.line);
  }
  return caption;
}

class ChartWriter {
 public:
  explicit ChartWriter(const Finding& finding) : culprits_(finding.culprits), lanes_(in_order(finding)) {
    for (const Lane* lane : lanes_) columns_ = std::max(columns_, lane->steps.size());
    for (const Kind kind : {Kind::parting, Kind::fault, Kind::end, Kind::call}) {
      if (selected_ == nullptr) selected_ = first_of(kind);
    }
    for (std::size_t column = 0; column < columns_ && !pinned_; ++column) {
      if (column_has(column, Kind::parting)) pinned_ = column;
    }
  }

  Chart write() && {
    if (columns_ == 0) return {};
    std::string rows;
    for (const Lane* lane : lanes_) rows += row(*lane);
    return {fmt::format(kChart, heading(), rows, panels_), std::move(style_)};
  }

 private:
  const Step* first_of(Kind kind) const {
    for (const Lane* lane : lanes_) {
      const auto found = std::ranges::find(lane->steps, kind, &Step::kind);
      if (found != lane->steps.end()) return &*found;
    }
    return nullptr;
  }

  bool column_has(std::size_t column, Kind kind) const {
    return std::ranges::any_of(lanes_, [&](const Lane* lane) {
      return column < lane->steps.size() && lane->steps[column].kind == kind;
    });
  }

  std::string_view class_of(std::size_t column) const {
    if (column == pinned_) return "at-parting pinned";
    if (column_has(column, Kind::parting)) return "at-parting";
    return column_has(column, Kind::fault) ? "at-fault" : "";
  }

  std::string heading() const {
    std::string html = R"(<tr><th class="who" scope="col">ranks</th>)";
    for (std::size_t column = 0; column < columns_; ++column) {
      std::string_view title = column_has(column, Kind::fault) ? "fault" : "";
      if (column_has(column, Kind::parting)) title = "parted here";
      html += fmt::format(R"(<th class="{}" scope="col">{}</th>)", class_of(column), title);
    }
    return html + "</tr>";
  }

  std::string row(const Lane& lane) {
    const std::size_t id = next_id_++;
    std::string html = fmt::format(R"(<tr id="s{}"><th class="who" scope="row">{}</th>)", id,
                                   html_ranks(lane.ranks, culprits_));
    for (std::size_t column = 0; column < columns_; ++column) {
      const bool empty = column >= lane.steps.size() || lane.steps[column].kind == Kind::gap;
      html += fmt::format(R"(<td class="{}">{}</td>)", class_of(column),
                          empty ? "" : add_step(lane, lane.steps[column]));
    }
    // A long list of ranks is on the page once for its lane, not once for each step.
    if (const std::string all = html_all_ranks(lane.ranks); !all.empty()) add_panel(id, all);
    return html + "</tr>\n";
  }

  // Shown while the selected step is in the element `s<id>`.
  void add_panel(std::size_t id, std::string_view html) {
    panels_ += fmt::format("<div class=\"panel\" id=\"p{}\">{}</div>\n", id, html);
    style_ += fmt::format(".chart:has(#s{0} :checked) #p{0}{{display:block}}\n", id);
  }

  std::string add_step(const Lane& lane, const Step& step) {
    const std::size_t id = next_id_++;
    const std::string detail = html_text(step.detail.empty() ? step.label : step.detail);
    const std::string number =
        step.sequence == 0 ? "" : fmt::format(" <small>call {}</small>", step.sequence);
    add_panel(id, fmt::format("<h3>{} {}{}</h3>\n{}", html_ranks(lane.ranks, {}), detail, number,
                              html_excerpts(step.excerpts)));
    return fmt::format(R"(<label class="step {}" id="s{}" title="{}"><input type="radio" name="step"{}>)"
                       "<b>{}</b><small>{}</small></label>",
                       kClasses.at(static_cast<std::size_t>(step.kind)), id, detail,
                       &step == selected_ ? " checked" : "", html_text(shown(step.label, kLongestLabel)),
                       caption_of(step));
  }

  const Ranks& culprits_;
  std::vector<const Lane*> lanes_;
  std::size_t columns_ = 0;
  const Step* selected_ = nullptr;
  std::optional<std::size_t> pinned_;  // The column that stays in view however far the chart is scrolled.
  std::size_t next_id_ = 0;
  std::string panels_;
  std::string style_;
};

}  // namespace

Chart chart_lanes(const Finding& finding) {
  return ChartWriter(finding).write();
}

}  // namespace lockstep::report
