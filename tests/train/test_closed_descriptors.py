"""A program of the C++ library that starts with descriptors 0 to 2 closed."""

from harness import guarded
from programs import EXAMPLES, on_ranks


def test_its_monitor_still_reports(lab):
    closed = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"]
    ranks = on_ranks(2, *closed, EXAMPLES / "mistakes", "barrier-on-main", f"--out={lab.scratch}")
    result = lab.run(guarded(ranks, "--grace=1"))
    result.assert_finding("mismatch", culprits=[0])
    assert result.warnings == []
