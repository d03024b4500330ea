"""No rank receives data from a call that does not pair, whichever of them calls first."""

import json
from collections import Counter

import pytest

from harness import PYTHON, ROOT

PROGRAM = ROOT / "tests/jobs/programs/repeat_fault.py"
faults = pytest.mark.parametrize("fault", ["dtype", "reduce_op"])


@faults
def test_nothing_gets_through_in_200_repeats(lab, fault):
    result = lab.run([PYTHON, PROGRAM, fault, 200], env={"LOCKSTEP": 1})
    assert json.loads(result.stdout) == {"repeats": 200, "leaks": 0}
    # Ranks that never reached the call would leak nothing either.
    assert Counter(json.loads(path.read_text())["verdict"] for path in result.reports) == {"mismatch": 200}


@faults
def test_unguarded_the_same_program_sees_data_every_time(lab, fault):
    result = lab.run([PYTHON, PROGRAM, fault, 10])
    assert json.loads(result.stdout) == {"repeats": 10, "leaks": 10}
