"""An InfiniBand port that went down names the host behind a timeout, unless the job went on after it."""

import pytest

from harness.explained import explain
from harness.logs import steps, timeout, torchrun_ends, traceback

RULE = "the-ranks-cannot-reach-each-other/port-down"
ALL_TIME_OUT = timeout(0) + timeout(1) + torchrun_ends({0: -6, 1: -6})
NO_ANSWER = (
    "node1:700:710 [0] net_ib.cc:9 NCCL WARN NET/IB : Got completion from peer 192.0.2.9<4> with error 12\n"
)
# NCCL has changed its words three times.
WORDINGS = [
    "Got async event : {}",
    "mlx5_2:1 Got async event : {}",
    "mlx5_2:1 Got async error event: {}",
    "mlx5_2:1 Got non-fatal async event: {}(10)",
]


def event(what="port error", host="falcon7", wording=WORDINGS[-1]):
    return f"{host}:800:810 [0] transport/net_ib.cc:253 NCCL WARN NET/IB : {wording.format(what)}\n"


@pytest.mark.parametrize("ending", [ALL_TIME_OUT, NO_ANSWER], ids=["timeout", "failed transfer"])
@pytest.mark.parametrize("wording", WORDINGS)
def test_the_host_whose_port_went_down_is_named(wording, ending):
    report = explain(log=steps(3) + event(wording=wording) + event("port active", wording=wording) + ending)
    assert (report["rule"], report["culprits"], report["retry"]) == (RULE, [], "yes")
    assert (report["suspect_hosts"], report["exclude_hosts"]) == (["falcon7"], [])
    assert ("port mlx5_2:1 of falcon7" if "mlx5" in wording else "port of falcon7") in report["advice"][0]
    assert report["evidence"][0]["line"] == 4 and "nothing shows why" not in report["summary"]


@pytest.mark.parametrize("wording", WORDINGS)
def test_a_port_that_went_down_is_no_fault_by_itself(wording):
    log = steps(3) + event(wording=wording) + event("port active", wording=wording)
    assert explain(log=log)["verdict"] == "healthy"


@pytest.mark.parametrize(
    "after",
    [
        steps(2) + ALL_TIME_OUT,
        timeout(0) + timeout(1, op="BROADCAST") + torchrun_ends({0: -6, 1: -6}),
        traceback("KeyError: 'x'", 1) + torchrun_ends({1: 1}, stopped=[0]),
    ],
    ids=["the job went on", "a mismatch", "an error"],
)
def test_a_port_changes_no_other_answer(after):
    plain, with_port = explain(log=after), explain(log=event() + after)
    for key in ("verdict", "rule", "culprits", "retry", "suspect_hosts"):
        assert with_port.get(key) == plain.get(key)


@pytest.mark.parametrize(("time", "matters"), [("09:19:58", True), ("09:00:00", False)])
def test_a_port_that_went_down_long_before_the_last_call_began_is_not_the_cause(time, matters):
    report = explain(log=f"[2025-12-06 {time}] {event()}{ALL_TIME_OUT}")
    assert (report["rule"] == RULE) == matters


def test_no_host_is_suspected_if_many_lost_a_port(tmp_path):
    for number in range(6):
        (tmp_path / f"{number}.log").write_text(event(host=f"falcon{number // 2}"))
    (tmp_path / "job.log").write_text(ALL_TIME_OUT)
    report = explain(tmp_path)
    assert "of falcon0 and 2 more" in report["advice"][0] and "suspect_hosts" not in report


def test_the_host_is_redacted(tmp_path):
    (tmp_path / "job.log").write_text(event(host="falcon") + ALL_TIME_OUT)
    report = explain("--redact", tmp_path / "job.log")
    assert report["rule"] == RULE and "falcon" not in str(report)
