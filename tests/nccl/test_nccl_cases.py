"""Every script of tests/cases, moved to NCCL and CUDA."""

import pytest

from harness import cases
from harness.nccl import TO_FIND_THE_KERNEL

KERNEL_FAILS = "barrier_in_finally_hides_error"
# These lean most on how NCCL waits. The others are marked slow.
QUICK = {
    "all_gather_different_shapes",
    KERNEL_FAILS,
    "both_ranks_recv_first",
    "ddp_join_uneven_inputs",
    "destroy_and_init_again",
    "new_group_on_some_ranks",
    "pipeline_send_recv",
    "rank_sigkilled",
    "reconfigure_after_a_rank_leaves",
    "reduced_tensors_are_freed",
    "retry_after_argument_error",
    "split_group_skipped_by_a_member",
}
SCRIPTS = [
    pytest.param(script, id=script.stem, marks=() if script.stem in QUICK else pytest.mark.slow)
    for kind in ("healthy", "faulty", "groups")
    for script in cases.scripts(kind)
]


@pytest.mark.parametrize("script", SCRIPTS)
def test_case(nccl, script):
    case, moved = cases.expectation(script), nccl.move(script)
    if script.stem == "split_group_skipped_by_a_member":  # Its calls do not block the CPU, so it can leave.
        case["verdict"].append("missing")
    if script.stem == "broadcast_different_memory_layout":  # NCCL's backends refuse the transposed tensor.
        case["verdict"] = ["mismatch", "rank_failed"]
    variables = TO_FIND_THE_KERNEL if script.stem in (KERNEL_FAILS, "rank_raises") else {}
    cases.check(nccl.run(moved, *cases.options_for(case), ranks=case["ranks"], **variables), moved, case)


def test_a_kernel_error_on_a_later_line_comes_with_the_way_to_find_its_own(nccl):
    [script] = (script for script in cases.scripts("faulty") if script.stem == KERNEL_FAILS)
    result = nccl.run(nccl.move(script), ranks=cases.expectation(script)["ranks"])
    result.assert_finding("rank_failed", culprits=[1])
    assert "CUDA_LAUNCH_BLOCKING=1" in result.report["advice"][0]
