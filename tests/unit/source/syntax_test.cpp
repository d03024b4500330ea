#include <gtest/gtest.h>
#include <rapidcheck.h>

#include "source/describe.h"

namespace lockstep::source {
namespace {

TEST(Syntax, StringsHideWhatLooksLikeCode) {
  EXPECT_EQ(blocks("if a:\n x = '''\nif rank == 0:\n  (\"\n'''\n HERE\n"), "branch 1-6");
  for (const char* literal :
       {R"('#(')", R"("\"(")", R"(r'\'(')", R"(Rb"\\")", "'a\\\nb'", R"(f"{{(")", R"(f"{a!r:'>{n}}")",
        R"(f"{x["k"]:#x} (")", R"(f'{f'{a}'}')", R"(rf'\{a["("]}')", R"(f"\N{EM DASH}")", "f'{a # }\n}'",
        "''", R"("""a"b""")"}) {
    const std::string code = std::string("if a:\n HERE(") + literal + ")\nb\n";
    EXPECT_EQ(context_here(code).blocks.size(), 1) << literal;
  }
}

TEST(Syntax, TabsFormFeedsLineEndingsAndAByteOrderMark) {
  const SourceContext context =
      context_here("\xef\xbb\xbfif rank == 0:\r\n\tfor é in b:\r\n\f\r\n\t\tHERE\r\n\tc");
  EXPECT_EQ(context.text, "\t\tHERE");
  EXPECT_EQ(describe(context.blocks), "branch 1-5 by rank, loop 2-4");
  EXPECT_EQ(context.blocks.at(0).text, "if rank == 0:");
  EXPECT_EQ(PythonFile::parse("a\rb\r").value().context_of(2).value().text, "b");
}

TEST(Syntax, RefusesWhatCannotBePython) {
  for (const char* text : {"f(a\n", "f(a]\n", "a)\n", "'open\n", "'''open\n", "f'{a\n", "if a\n b\n",
                           "if a:\nb\n", "if a:\n", "a\n b\n", "if a:\n  b\n c\n", "echo $HOME\n", "a \\"}) {
    EXPECT_FALSE(PythonFile::parse(text)) << text;
  }
  EXPECT_FALSE(PythonFile::parse(std::string(100000, '(') + std::string(100000, ')')));
}

TEST(Syntax, ALineWithoutCodeHasNoContext) {
  const PythonFile file = PythonFile::parse("a\n\n# b\nc\n").value();
  for (const int line : {-1, 0, 2, 3, 5}) EXPECT_FALSE(file.context_of(line)) << line;
  EXPECT_EQ(file.context_of(4).value().text, "c");
}

TEST(Syntax, CommentsChangeNothing) {
  const std::vector<std::string> lines = {
      "def f():",        " for a in b:", "  if (late and", "    done):",     "   continue",
      "  if rank == 0:", "   x = [",     "    HERE()",     "    for c in d]"};
  const std::vector<std::string> comments = {"",     "# if rank == 0:", "# '''", "# (",      "#]",
                                             "# \\", "# return",        "# \"",  "# <- here"};
  EXPECT_TRUE(rc::check([&] {
    std::string code;
    for (const std::string& line : lines) code += line + *rc::gen::elementOf(comments) + "\n";
    RC_ASSERT(blocks(code) == "loop 2-9, branch 6-9 by rank, loop 9-9");
    RC_ASSERT(exits(code) == "skip 3-5");
  }));
}

TEST(Syntax, AnyJumbleGivesBlocksThatAreInTheFile) {
  const std::vector<std::string> starts = {"",       "if ",   "elif ",  "else",  "for ",    "def ",
                                           "class ", "with ", "match ", "case ", "except ", "async "};
  const std::vector<std::string> words = {
      "rank", "self", ".",  "=",      "==",    "0",      "-",       "%",         ",",    ";",
      ":=",   "()",   "[]", "(rank)", "int",   "not",    "and",     "if",        "else", "for",
      "in",   "as",   "@",  "return", "break", "'RANK'", "(a for)", "(if else)", "None"};
  const auto jumble =
      rc::gen::scale(0.07, rc::gen::container<std::vector<std::string>>(rc::gen::elementOf(words)));
  EXPECT_TRUE(rc::check([&] {
    constexpr int kLines = 30;
    const auto some_words = [&] {
      std::string text;
      for (const std::string& word : *jumble) text += word + " ";
      return text;
    };
    std::string code;
    for (int line = 0; line < kLines; ++line) {
      const std::string start = *rc::gen::elementOf(starts);
      const std::string text =
          start.empty() ? "a " + some_words() : start + " " + some_words() + ": " + some_words();
      code += PythonFile::parse(text) ? text + "\n" : "pass\n";
    }
    const PythonFile file = PythonFile::parse(code).value();
    for (int line = 1; line <= kLines; ++line) {
      for (const Block& block : file.context_of(line).value_or(SourceContext{}).blocks) {
        RC_ASSERT(1 <= block.line && block.line <= line && line <= block.last_line &&
                  block.last_line <= kLines);
      }
    }
  }));
}

}  // namespace
}  // namespace lockstep::source
