"""A bad option or variable names itself and what is allowed."""

import pytest

from harness import LOCKSTEP, forkrun, guarded
from harness.scripts import HEALTHY

BAD_VALUES = pytest.mark.parametrize(
    ("option", "value", "allowed"),
    [
        ("on-fault", "explode", ["end", "report"]),
        ("grace", "soon", ["90s", "10m"]),
        ("grace", "-5", ["90s", "10m"]),
        ("grace", "nan", ["90s", "10m"]),
    ],
)


def assert_refused(result, *words):
    assert (result.status, result.stdout) == (125, "")
    assert [word for word in words if word not in result.stderr] == []


@BAD_VALUES
def test_a_bad_option(lab, option, value, allowed):
    result = lab.run(guarded(["echo", "started"], f"--{option}={value}"))
    assert_refused(result, f"--{option}", value, *allowed)


@BAD_VALUES
def test_a_bad_variable(lab, option, value, allowed):
    variable = f"LOCKSTEP_{option.upper().replace('-', '_')}"
    assert_refused(lab.run(guarded(["echo", "started"]), env={variable: value}), variable, value, *allowed)


def test_an_unknown_option(lab):
    assert_refused(lab.run(guarded(["echo", "started"], "--on-falut=end")), "--on-falut")


def test_no_command(lab):
    result = lab.run([LOCKSTEP, "run"])
    assert_refused(result)
    assert "command" in result.stderr.lower()


@pytest.mark.parametrize("duration", ["90", "90s", "10m", "2h"])
def test_durations(lab, duration):
    result = lab.run(guarded(["echo", "started"], "--grace", duration))
    assert (result.status, result.stdout) == (0, "started\n")


def test_an_option_overrides_its_variable(lab):
    result = lab.run(
        guarded(["true"], "--report", "report.json"), env={"LOCKSTEP_REPORT": "/proc/report.json"}
    )
    assert result.status == 0


def test_a_bad_variable_without_the_prefix_is_named_once_and_the_job_runs(lab):
    result = lab.run(forkrun(lab.script(HEALTHY)), env={"LOCKSTEP": 1, "LOCKSTEP_ON_FAULT": "explode"})
    assert (result.status, result.stdout, len(result.warnings)) == (0, "finished\n" * 2, 1)
    assert all(word in result.warnings[0] for word in ("LOCKSTEP_ON_FAULT", "explode", "end", "report"))
