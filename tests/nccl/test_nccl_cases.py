"""Every script of tests/cases, moved to NCCL and CUDA."""

import pytest

from harness import cases

# These lean most on how NCCL waits. The others are marked slow.
QUICK = {
    "all_gather_different_shapes",
    "barrier_in_finally_hides_error",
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
    cases.check(nccl.run(moved, *cases.options_for(case), ranks=case["ranks"]), moved, case)
