"""The training scripts of tests/cases. The first line of each says what the guard must make of it."""

import json

from harness.commands import ROOT


def scripts(kind):
    found = sorted((ROOT / "tests/cases" / kind).glob("*.py"))
    assert found, f"no {kind} cases"
    return found


def expectation(script):
    return json.loads(script.read_text().partition("\n")[0].partition("# case:")[2])


def verdicts_of(case):
    return case["verdict"] if isinstance(case["verdict"], list) else [case["verdict"]]


def options_for(case):
    return ["--stall-limit", "8"] if "stalled" in verdicts_of(case) else []


def check(result, script, case):
    if case["verdict"] == "healthy":
        result.assert_healthy()
        assert "finished" in result.stdout
    else:
        result.assert_finding(*verdicts_of(case), culprits=case["culprits"], marked_in=script)
