#include <fmt/format.h>

#include "report/content.h"
#include "report/lanes.h"
#include "report/markup.h"
#include "report/report.h"
#include "report/stylesheet.h"

namespace lockstep {
namespace {

using report::html_text;

// The policy allows no script and no request, whatever a report may come to hold.
constexpr std::string_view kPage = R"(<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>{style}</style>
</head>
<body class="{level}">
<header>
<div class="top"><span class="verdict">{tag}</span><span>Lockstep</span></div>
<h1>{summary}</h1>
{context}</header>
<main>
{sections}</main>
<footer><dl>
{facts}</dl></footer>
</body>
</html>
)";

std::string paragraphs(const std::vector<std::string>& texts) {
  std::string html;
  for (const std::string& text : texts) html += fmt::format("<p>{}</p>\n", html_text(text));
  return html;
}

std::string parties(const Finding& finding) {
  if (finding.parties.empty()) return "";
  std::string html = R"(<section><h2>What each rank did</h2><div class="parties">)";
  for (const Party& party : finding.parties) {
    html += fmt::format("<article class=\"card\"><h3>{} {}</h3>\n{}{}{}</article>\n",
                        report::html_ranks(party.ranks, finding.culprits), html_text(party.action),
                        report::html_excerpts(party.excerpts), paragraphs(party.details),
                        report::html_all_ranks(party.ranks));
  }
  return html + "</div></section>\n";
}

std::string remarks(const Finding& finding) {
  std::string items;
  const auto add = [&](std::string_view kind, std::string_view text) {
    items += fmt::format("<li class=\"{0}\"><b>{0}</b><span>{1}</span></li>\n", kind, html_text(text));
  };
  for (const std::string& help : finding.advice) add("help", help);
  for (const std::string& note : finding.notes) add("note", note);
  if (!finding.cause.empty()) add("more", report::further_reading(finding));
  if (items.empty()) return "";
  return fmt::format("<section><h2>{}</h2><ul class=\"card remarks\">\n{}</ul></section>\n",
                     finding.advice.empty() ? "Notes" : "What to change", items);
}

std::string facts(const Finding& finding) {
  std::string html;
  const auto add = [&](std::string_view name, std::string_view text) {
    if (!text.empty()) html += fmt::format("<dt>{}</dt><dd>{}</dd>\n", name, html_text(text));
  };
  add("Run", report::describe_job(finding.job));
  add("Where", finding.culprit_hosts);
  add("Versions", report::describe_versions(finding.job));
  return html;
}

}  // namespace

std::string render_html(const Finding& finding) {
  constexpr std::size_t kLongestTitle = 120;
  constexpr std::size_t kLongestHeadline = 400;
  const report::Chart chart = report::chart_lanes(finding);
  const std::string tag = report::tag_of(finding);
  return fmt::format(kPage,
                     fmt::arg("title", html_text(report::shown(tag + ": " + finding.summary, kLongestTitle))),
                     fmt::arg("style", std::string(report::kStylesheet) + chart.style),
                     fmt::arg("level", tag.substr(0, tag.find('['))), fmt::arg("tag", tag),
                     fmt::arg("summary", html_text(report::shown(finding.summary, kLongestHeadline))),
                     fmt::arg("context", paragraphs(finding.context)),
                     fmt::arg("sections", chart.html + remarks(finding) + parties(finding)),
                     fmt::arg("facts", facts(finding)));
}

}  // namespace lockstep
