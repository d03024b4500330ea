"""The scripts of examples/causes and the like, each run once for all the tests that ask for it."""

import fcntl
import json

from harness import cases
from harness.batch import batch_job, run_batch
from harness.commands import ROOT
from harness.lab import Lab

EXAMPLES = ROOT / "examples/causes"
BROKEN = sorted(EXAMPLES.glob("*/broken.py"))
FIXED = sorted(EXAMPLES.glob("*/fixed*.py"))
SLOW_IMPORTS = ("lightning", "transformers", "torchmetrics")


def name_of(script):
    return f"{script.parent.name}.{script.stem}"


def case_of(script):
    return cases.expectation(script.with_name("broken.py") if script.stem.startswith("fixed") else script)


def _job(folder, script):
    case = case_of(script)
    job = batch_job(folder / name_of(script), script, case["ranks"], "stalled" in cases.verdicts_of(case))
    if script.parent.name == "every-rank-sleeps":
        job["env"]["LOCKSTEP_IDLE_LIMIT"] = "4"
    return job


def _order(script):
    """Those that wait come first, so that others run meanwhile. What one imports, all later ones have."""
    return any(word in script.read_text() for word in SLOW_IMPORTS), case_of(script)["verdict"] != "stalled"


def run_once(request, tap_cache, name, variables):
    """Run the script of each chosen test that has this fixture. The first of pytest's workers does it."""
    base = request.getfixturevalue("tmp_path_factory").getbasetemp()
    root = (base.parent if hasattr(request.config, "workerinput") else base) / name
    tests = [item for item in request.session.items if request.fixturename in item.fixturenames]
    scripts = sorted(dict.fromkeys(item.callspec.params["script"] for item in tests), key=_order)
    with root.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not root.exists():
            root.mkdir()
            lab = Lab(root, tap_cache)
            lab.env["FORKRUN_QUICK_EXIT"] = "1"
            try:
                run_batch(lab, [_job(lab.folder, script) for script in scripts], variables)
            finally:
                lab.close()
    return lambda script: root / "work" / name_of(script)


def output_in(folder):
    return (folder / "output").read_text(errors="replace")


def report_in(folder):
    print(output_in(folder))
    return json.loads((folder / "report.json").read_text())
