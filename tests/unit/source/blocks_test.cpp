#include <gtest/gtest.h>

#include "source/describe.h"

namespace lockstep::source {
namespace {

TEST(Blocks, AreListedOutermostFirstWithTheirText) {
  const SourceContext context = context_here(
      "for batch in loader:\n"
      "    if rank == 0:  # log\n"
      "        HERE()\n"
      "\n"
      "    step()\n"
      "# done\n");
  EXPECT_EQ(context.text, "        HERE()");
  EXPECT_EQ(context.blocks,
            (std::vector<Block>{{Block::Kind::loop, 1, 5, "for batch in loader:", false},
                                {Block::Kind::branch, 2, 3, "    if rank == 0:  # log", true}}));
}

TEST(Blocks, LaterBranchesInheritARankCondition) {
  EXPECT_EQ(blocks("if rank == 0:\n a\nelif late:\n b\nelse:\n HERE\n"), "branch 5-6 by rank");
  EXPECT_EQ(blocks("if late:\n HERE\nelif rank == 0:\n b\n"), "branch 1-2");
  EXPECT_EQ(blocks("if rank == 0:\n a\nif late:\n b\nelse:\n HERE\n"), "branch 5-6");
  EXPECT_EQ(blocks("for x in y:\n if rank == 0:\n  break\nelse:\n HERE\n"), "branch 4-5");
}

TEST(Blocks, AHeaderIsOutsideItsOwnBlockUnlessItRepeats) {
  EXPECT_EQ(blocks("if HERE() and rank == 0:\n a\n"), "");
  EXPECT_EQ(blocks("with HERE.main_process_first():\n a\n"), "");
  EXPECT_EQ(blocks("for batch in HERE:\n a\n"), "loop 1-2");
  EXPECT_EQ(blocks("if rank == 0:\n a\nelif HERE():\n b\n"), "branch 3-4 by rank");
  EXPECT_EQ(blocks("if late:\n a\nelif HERE() == rank:\n b\n"), "branch 3-4");
}

TEST(Blocks, Exceptions) {
  EXPECT_EQ(blocks("try:\n HERE\nexcept E:\n b\n"), "guarded 1-2");
  EXPECT_EQ(blocks("try:\n HERE\nfinally:\n b\n"), "");
  EXPECT_EQ(blocks("try:\n a\nexcept* (E, F) as e:\n HERE\n"), "handler 3-4");
  EXPECT_EQ(blocks("try:\n a\nexcept E:\n b\nelse:\n HERE\n"), "branch 5-6");
  EXPECT_EQ(blocks("try:\n a\nfinally:\n HERE\n"), "cleanup 3-4");
}

TEST(Blocks, Contexts) {
  EXPECT_EQ(blocks("with torch.no_grad():\n HERE\n"), "context 1-2");
  EXPECT_EQ(blocks("with a as b, accelerator.main_process_first():\n HERE\n"), "context 1-2 by rank");
  EXPECT_EQ(blocks("with open(path(rank)) as rank0_file:\n HERE\n"), "context 1-2");
  EXPECT_EQ(blocks("with (\n a as b,\n fabric.rank_zero_first(),\n):\n HERE\n"), "context 1-5 by rank");
  EXPECT_EQ(blocks("async def f():\n async with a:\n  async for x in y:\n   await HERE()\n"),
            "context 2-4, loop 3-4");
}

TEST(Blocks, MatchAndCaseAreKeywordsOnlyInAMatch) {
  EXPECT_EQ(blocks("match rank:\n case 0:\n  a\n case _:\n  HERE\n"), "branch 4-5 by rank");
  EXPECT_EQ(blocks("match mode:\n case {'a': 1}: HERE\n case _ if rank == 0: b\n"), "branch 2-2");
  EXPECT_EQ(blocks("match mode:\n case 1 if rank == 0: a\n case _: HERE\n"), "branch 3-3 by rank");
  EXPECT_EQ(blocks("match = re.match(a)\ncase: int = 3\nif match:\n HERE\n"), "branch 3-4");
}

TEST(Blocks, StopAtTheFunction) {
  EXPECT_EQ(blocks("if rank == 0:\n def f():\n  while a:\n   HERE\n"), "loop 3-4");
  EXPECT_EQ(blocks("@rank_zero_only\ndef f():\n def g():\n  HERE\n"), "");
  EXPECT_EQ(blocks("if rank == 0:\n def f(a: int = 1) -> int: return a\n HERE\n"), "branch 1-3 by rank");
}

TEST(Blocks, DecoratorsCountOnlyIfTheyGoByRank) {
  EXPECT_EQ(blocks("class A:\n @rank_zero_only\n @torch.no_grad()\n def f(self):\n  if a:\n   HERE\n"),
            "decorator 2-6 by rank, branch 5-6");
  EXPECT_EQ(blocks("@accelerator.on_main_process\ndef f(): HERE\n"), "decorator 1-2 by rank");
  EXPECT_EQ(blocks("@state.on_process(process_index=2)\nasync def f():\n HERE\n"), "decorator 1-3 by rank");
  EXPECT_EQ(blocks("@rank_zero_only\ndef f(): a\ndef g(): HERE\n"), "");
}

TEST(Blocks, OneLineBodiesAndLongHeaders) {
  EXPECT_EQ(blocks("if rank == 0: a; HERE()\nb\n"), "branch 1-1 by rank");
  EXPECT_EQ(blocks("if rank == 0: a\nHERE\n"), "");
  EXPECT_EQ(blocks("if (\n late\n and rank == 0\n):\n f(\n1,\nHERE,\n )\n"), "branch 1-8 by rank");
  EXPECT_EQ(blocks("if late and \\\nrank == 0:\n HERE\n"), "branch 1-3 by rank");
  EXPECT_EQ(blocks("while x := a[1:2] or (lambda: 1):\n HERE\n"), "loop 1-2");
  EXPECT_EQ(blocks("for f in lambda: 1, lambda: 2:\n HERE\n"), "loop 1-2");
}

TEST(Blocks, ConditionalExpressions) {
  EXPECT_EQ(blocks("x = HERE() if rank == 0 else None\n"), "branch 1-1 by rank");
  EXPECT_EQ(blocks("x = a if late else HERE() if rank == 0 else b\n"), "branch 1-1 by rank");
  EXPECT_EQ(blocks("x = (\n HERE()\n if late\n else b\n)\n"), "branch 3-4");
  EXPECT_EQ(blocks("print(HERE() if rank == 0 else '')\n"), "branch 1-1 by rank");
  EXPECT_EQ(blocks("log(\n HERE() if rank == 0 else 0,\n)\n"), "branch 2-2 by rank");
  EXPECT_EQ(blocks("rank == 0 and HERE()\n"), "branch 1-1 by rank");
  EXPECT_EQ(blocks("late and HERE()\n"), "");
}

TEST(Blocks, AConditionalArgumentDoesNotDecideItsCall) {
  EXPECT_EQ(blocks("dist.gather(HERE, [empty(1) for _ in y] if rank == 0 else None)\n"), "");
  EXPECT_EQ(blocks("dist.gather(HERE,\n parts if rank == 0 else None)\n"), "");
}

TEST(Blocks, Comprehensions) {
  EXPECT_EQ(blocks("x = [HERE(t) for t in ts if rank == 0]\n"), "loop 1-1, branch 1-1 by rank");
  EXPECT_EQ(blocks("x = sum(HERE(t) if a else 0 for t in ts)\n"), "loop 1-1, branch 1-1");
  EXPECT_EQ(blocks("x = {\n k: HERE(v)\n for k, v in m.items()\n}\n"), "loop 3-3");
}

TEST(Exits, AnywhereInALoopAroundTheLine) {
  EXPECT_EQ(exits("for a in b:\n if empty:\n  continue\n HERE\n if done: break\n try: c\n except E:\n  "
                  "log()\n  return 1\n"),
            "skip 2-3, stop 5-5, stop 7-9");
  EXPECT_EQ(exits("for a in b:\n for c in d:\n  HERE\n if rank == 0:\n  break\n"), "stop 4-5 by rank");
  EXPECT_EQ(exits("for a in HERE:\n if done:\n  break\n"), "stop 2-3");
}

TEST(Exits, NotThoseOfOtherLoopsOrFunctions) {
  EXPECT_EQ(exits("for a in b:\n for c in d:\n  if e:\n   break\n HERE\n"), "");
  EXPECT_EQ(exits("for a in b:\n if e:\n  break\nHERE\n"), "");
  EXPECT_EQ(exits("for a in b:\n def f():\n  if e:\n   return\n HERE\n"), "");
  EXPECT_EQ(exits("for a in b:\n for c in d:\n  if e:\n   return\n HERE\n"), "stop 3-4");
}

TEST(Exits, ThoseThatLeaveTheFunctionFirst) {
  EXPECT_EQ(exits("def f():\n if not is_main_process:\n  return\n HERE\n if a:\n  return\n"),
            "stop 2-3 by rank");
  EXPECT_EQ(exits("if rank == 0: a\nelse: sys.exit(0)\nif b: raise SystemExit\nif c: exit_stack()\nHERE\n"),
            "stop 2-2 by rank, stop 3-3");
  EXPECT_EQ(exits("def f():\n if a:\n  with b:\n   return\n HERE\n"), "stop 2-4");
  EXPECT_EQ(exits("def f():\n if a:\n  HERE\n  return\n"), "");
}

}  // namespace
}  // namespace lockstep::source
