"""Every script of tests/cases gets the same answer on several hosts as on one."""

import pytest

from harness import cases
from harness.nccl import TO_FIND_THE_KERNEL

pytestmark = pytest.mark.slow


def layouts(script):
    """The ranks of each host: on two hosts, and one to a host."""
    size = cases.expectation(script)["ranks"]
    return sorted({(size - size // 2, size // 2), (1,) * size})


def each(kind, only=None):
    # Those that import a library come last, since the fork server keeps it and then forks more slowly.
    scripts = sorted(cases.scripts(kind), key=lambda script: cases.expectation(script)["needs"])
    return pytest.mark.parametrize(
        ("script", "ranks"),
        [
            pytest.param(script, ranks, id=f"{script.stem}-{'+'.join(map(str, ranks))}")
            for script in scripts
            for ranks in layouts(script)
            if only is None or script.stem in only
        ],
    )


def check_healthy(make_hosts, spread, script, ranks, env=None):
    outcome = spread(
        make_hosts(len(ranks), own_folders=True), script, ranks=ranks, env=env, cold=bool(env)
    ).finish()
    outcome.assert_healthy()
    assert "finished" in outcome.stdout


def check_faulty(make_hosts, spread, script, ranks, env=None, **differences):
    case = {**cases.expectation(script), **differences}
    hosts = make_hosts(len(ranks), own_folders=True)
    outcome = spread(
        hosts, script, ranks=ranks, options=cases.options_for(case), env=env, cold=bool(env)
    ).finish()
    outcome.assert_finding(*cases.verdicts_of(case), culprits=case["culprits"], marked_in=script)


@each("faulty")
def test_a_faulty_job_is_diagnosed(make_hosts, spread, script, ranks):
    # There the first rank of each host takes the branch, so with one rank a host nothing is wrong.
    if script.stem != "accelerate_save_barrier_on_main":
        check_faulty(make_hosts, spread, script, ranks)
    elif max(ranks) > 1:
        check_faulty(make_hosts, spread, script, ranks, culprits=[0, ranks[0]])
    else:
        check_healthy(make_hosts, spread, script, ranks)


@each("healthy")
def test_a_healthy_job_is_left_alone(make_hosts, spread, script, ranks):
    check_healthy(make_hosts, spread, script, ranks)


@each(
    "faulty",
    only={
        "all_gather_different_shapes",
        "early_stop_on_local_loss",
        "rank_raises",
        "rank_sigkilled",
        "two_groups_opposite_order",
        "uneven_dataloaders",
    },
)
def test_a_faulty_job_is_diagnosed_on_nccl(make_hosts, spread, nccl, script, ranks):
    variables = TO_FIND_THE_KERNEL if script.stem == "rank_raises" else {}
    check_faulty(make_hosts, spread, nccl.move(script), ranks, nccl.environment(**variables))


@each("healthy", only={"ddp_join_uneven_inputs", "pipeline_send_recv"})
def test_a_healthy_job_is_left_alone_on_nccl(make_hosts, spread, nccl, script, ranks):
    check_healthy(make_hosts, spread, nccl.move(script), ranks, nccl.environment())
