#include <gtest/gtest.h>

#include "source/describe.h"

namespace lockstep::source {
namespace {

bool by_rank(const std::string& code) {
  return context_here(code).blocks.at(0).depends_on_rank;
}

bool condition_by_rank(const std::string& condition) {
  return by_rank("if " + condition + ":\n HERE\n");
}

TEST(RankConditions, KnowTheLibrariesIdioms) {
  for (const char* condition : {"rank == 0",
                                "0 != rank",
                                "not rank",
                                "rank in LEARNERS",
                                "rank % 2",
                                "rank < world_size - 1",
                                "step == 3 + rank",
                                "args.local_rank in [-1, 0]",
                                "args.local_rank not in (-1, 0)",
                                "local_rank <= 0",
                                "local_rank == -1 or torch.distributed.get_rank() == 0",
                                "dist.get_rank(group) > 0",
                                "step % 10 == 0 and (late or self.global_rank == 0)",
                                "accelerator.is_main_process",
                                "not accelerator.is_local_main_process",
                                "PartialState().process_index == 1",
                                "self.trainer.is_global_zero",
                                "rank_zero_only.rank == 0",
                                "trainer.is_world_process_zero()",
                                "state.is_local_process_zero",
                                "training_args.should_save",
                                "master_process",
                                "utils.is_main_process()",
                                "is_rank_0()",
                                "IS_MASTER",
                                "engine.is_last_stage()",
                                "mpu.get_data_parallel_rank() == 0",
                                "mesh['dp'].get_local_rank() == 0",
                                "hvd.rank() == 0",
                                "comm.Get_rank() == 0",
                                "os.environ['RANK'] == '0'",
                                "int(os.environ[\"LOCAL_RANK\"])",
                                "int(os.environ.get('RANK', 0)) == 0",
                                "os.getenv('SLURM_PROCID') == '0'",
                                "getattr(args, 'rank', 0) == 0",
                                "(r := dist.get_rank()) == 0",
                                "lora_args.local_rank == 0"}) {
    EXPECT_TRUE(condition_by_rank(condition)) << condition;
  }
}

TEST(RankConditions, AreNotFooledByLookalikes) {
  for (const char* condition : {"lora_rank > 0",
                                "lora_config.rank > 0",
                                "torch.linalg.matrix_rank(x) < 3",
                                "world_size > 1",
                                "local_rank != -1",
                                "-1 == args.local_rank",
                                "local_rank >= 0",
                                "rank is not None",
                                "loss < LIMITS[rank]",
                                "has_data(rank)",
                                "shards[rank].empty",
                                "len(data[rank::world]) > 0",
                                "ranks",
                                "src_rank == 0",
                                "rerank",
                                "'RANK' in os.environ",
                                "os.environ.get('RANK')",
                                "a and os.getenv('LOCAL_RANK')",
                                "int(os.environ.get('RANK', -1)) != -1",
                                "control.should_save",
                                "config.rank0_only",
                                "broadcast_from_rank0",
                                "args.main_process_port",
                                "mode == 'rank'",
                                "name == f'{rank}'",
                                "__name__ == '__main__'",
                                "dist.is_initialized()"}) {
    EXPECT_FALSE(condition_by_rank(condition)) << condition;
  }
}

TEST(RankConditions, FollowVariables) {
  EXPECT_TRUE(by_rank("r = dist.get_rank()\nlead: bool = r == 0\nif lead:\n HERE\n"));
  EXPECT_TRUE(by_rank("me, n = dist.get_rank(), dist.get_world_size()\nif me == 0:\n HERE\n"));
  EXPECT_FALSE(by_rank("me, n = dist.get_rank(), dist.get_world_size()\nif n == 2:\n HERE\n"));
  EXPECT_TRUE(by_rank("if ddp:\n lead = ddp_rank == 0\nelse:\n lead = True\nif lead:\n HERE\n"));
  EXPECT_TRUE(by_rank("writer = Writer() if rank == 0 else None\nif writer is not None:\n HERE\n"));
  EXPECT_TRUE(by_rank("stage = rank // per_stage\nif stage == 0:\n HERE\n"));
  EXPECT_TRUE(by_rank("def f():\n if LEAD:\n  HERE\nLEAD = os.environ['RANK'] == '0'\n"));
  EXPECT_TRUE(
      by_rank("class A:\n def f(self):\n  if self.lead:\n   HERE\n def g(self):\n  self.lead = rank == 0\n"));
  EXPECT_TRUE(by_rank("def leads():\n 'Doc.'\n return dist.get_rank() == 0\nif leads():\n HERE\n"));
}

TEST(RankConditions, LeaveVariablesThatOnlyTouchedARank) {
  EXPECT_FALSE(by_rank("ddp = int(os.environ.get('RANK', -1)) != -1\nif ddp:\n HERE\n"));
  EXPECT_FALSE(by_rank("limit = LIMITS[rank]\nif loss < limit:\n HERE\n"));
  EXPECT_FALSE(by_rank("loss = loss + rank\nif loss < 1:\n HERE\n"));
  EXPECT_FALSE(by_rank("x = load() if rank == 0 else empty()\nif x > 0:\n HERE\n"));
  EXPECT_FALSE(by_rank("done = rank == 0\ndone = loss < 1\nif done:\n HERE\n"));
  EXPECT_FALSE(by_rank("def f():\n a = rank == 0\ndef g():\n if a:\n  HERE\n"));
  EXPECT_FALSE(by_rank("a = rank == 0\ndef g(a):\n if a:\n  HERE\n"));
  EXPECT_FALSE(by_rank("a = b = 1\na = b; b = a\nif a:\n HERE\n"));
}

TEST(RankConditions, KnowWhenRankIsSomethingElse) {
  EXPECT_FALSE(by_rank("rank = matrix_rank(x)\nif rank < 3:\n HERE\n"));
  EXPECT_FALSE(
      by_rank("class LoRALinear:\n def f(self, rank):\n  self.rank = rank\n  if self.rank > 0:\n   HERE\n"));
  EXPECT_TRUE(
      by_rank("class LoraTrainer:\n def f(self, rank):\n  self.rank = rank\n  if self.rank > 0:\n   HERE\n"));
  EXPECT_EQ(blocks("for rank in range(n):\n if rank == 0:\n  HERE\n"), "loop 1-3, branch 2-3");
  EXPECT_EQ(blocks("for i in range(n):\n if rank == i:\n  HERE\n"), "loop 1-3, branch 2-3 by rank");
}

}  // namespace
}  // namespace lockstep::source
