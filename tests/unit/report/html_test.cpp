// What needs no browser. tests/html looks at the page in one.
#include <gmock/gmock.h>

#include <algorithm>

#include "report/examples.h"
#include "report/report.h"

namespace lockstep {
namespace {

using testing::HasSubstr;
using testing::Not;

TEST(Html, TextNeverBecomesMarkup) {
  EXPECT_TRUE(rc::check([] {
    const auto attack =
        rc::gen::map(awkward_text(), [](const std::string& text) { return text + "\" onload='<x-tag>"; });
    std::string page = render_html(random_finding(attack));
    RC_ASSERT(page.find("<x-tag") == std::string::npos);
    RC_ASSERT(page.find("<script") == std::string::npos);
    RC_ASSERT(page.find("\" onload") == std::string::npos);
    std::erase(page, '\n');
    RC_ASSERT(printable(page) == page);
  }));
}

TEST(Html, LeavesOutEmptySections) {
  EXPECT_THAT(render_html({.summary = "all ranks agree", .lanes = {{{0}, {}}}}),
              HasSubstr("<main>\n</main>"));
}

TEST(Html, ListsAllRanksOnlyWhereTheirNameIsCutShort) {
  EXPECT_THAT(render_html({.parties = {{{0, 2, 4}}}}), Not(HasSubstr("<details>")));
  EXPECT_THAT(render_html({.parties = {{{0, 2, 4, 6, 8, 10, 12, 13, 14, 20}}}}),
              HasSubstr("<summary>All 10 ranks</summary><p>0, 2, 4, 6, 8, 10, 12-14, 20</p>"));
}

}  // namespace
}  // namespace lockstep
