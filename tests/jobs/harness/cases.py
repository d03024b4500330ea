"""The training scripts of tests/cases. The first line of each says what the guard must make of it."""

import json

from harness.commands import ROOT


def scripts(kind):
    found = sorted((ROOT / "tests/cases" / kind).glob("*.py"))
    assert found, f"no {kind} cases"
    return found


def expectation(script):
    return json.loads(script.read_text().partition("\n")[0].removeprefix("# case:"))
