// Turns the JSON report on standard input into a page, so that tests need no job of 1,000 ranks.
#include <iostream>
#include <sstream>

#include "report/report.h"

int main() {
  std::ostringstream json;
  json << std::cin.rdbuf();
  std::cout << lockstep::render_html(lockstep::parse_report(json.str()));
}
