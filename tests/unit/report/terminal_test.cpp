#include <fcntl.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <cstdlib>

#include "report/report.h"

namespace lockstep {
namespace {

TEST(Printable, KeepsText) {
  EXPECT_EQ(printable("naïve 模型 🔥 C:\\data"), "naïve 模型 🔥 C:\\data");
}

TEST(Printable, SpellsOutControls) {
  EXPECT_EQ(printable("\x1b]0;title\a\r\n\t\x7f"), R"(\x1b]0;title\x07\r\n\t\x7f)");
  EXPECT_EQ(printable(std::string_view("a\0b", 3)), R"(a\x00b)");
  EXPECT_EQ(printable("\u009b2J \u202ecba\u202c \u2066x\u2069 \u2028"),
            R"(\u009b2J \u202ecba\u202c \u2066x\u2069 \u2028)");
}

TEST(Printable, SpellsOutBrokenUtf8) {
  EXPECT_EQ(printable("caf\xe9 \x9b"), R"(caf\xe9 \x9b)");
  EXPECT_EQ(printable("\xe6\xa8"), R"(\xe6\xa8)") << "cut short";
  EXPECT_EQ(printable("\xc0\x9b"), R"(\xc0\x9b)") << "an overlong escape";
  EXPECT_EQ(printable("\xed\xa0\x80"), R"(\xed\xa0\x80)") << "a surrogate";
  EXPECT_EQ(printable("\xf4\x90\x80\x80"), R"(\xf4\x90\x80\x80)") << "past the last code point";
}

TEST(ColourFor, IsOnOnlyForATerminalThatWantsIt) {
  const int terminal = posix_openpt(O_RDWR | O_NOCTTY);
  const int file = open("/dev/null", O_WRONLY);
  ASSERT_GE(terminal, 0);
  setenv("TERM", "xterm", 1);
  setenv("NO_COLOR", "", 1);
  EXPECT_EQ(colour_for(terminal), Colour::on);
  EXPECT_EQ(colour_for(file), Colour::off);

  setenv("NO_COLOR", "1", 1);
  EXPECT_EQ(colour_for(terminal), Colour::off);

  unsetenv("NO_COLOR");
  setenv("TERM", "dumb", 1);
  EXPECT_EQ(colour_for(terminal), Colour::off);
  close(terminal);
  close(file);
}

}  // namespace
}  // namespace lockstep
