"""Run a broken training job under the guard, then its fixed twin. Exits 0 only if both behave."""

import difflib
import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

BROKEN = Path(__file__).resolve().with_name("train.py")
FIXED = BROKEN.with_name("train_fixed.py")
EXIT_OUT_OF_STEP = 86
TIMEOUT_S = 120  # Should the guard miss the fault, the demo fails after this, not after half an hour.


def heading(text: str) -> None:
    print(f"\n==== {text}\n", flush=True)


def require(holds: object, complaint: str) -> None:
    if not holds:
        sys.exit(f"The demo failed: {complaint}.")


def run(command: list[str], folder: Path) -> int:
    print(f"$ {shlex.join(command)}", flush=True)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **os.environ, "PATH": path}
    return subprocess.run(command, cwd=folder, env=env).returncode


def run_guarded(script: Path, folder: Path) -> int:
    torchrun = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=3"]
    return run(["lockstep", "run", *torchrun, str(script), f"--timeout={TIMEOUT_S}"], folder)


def show_fault(folder: Path) -> None:
    heading("A job that, unguarded, hangs at its first checkpoint until the timeout")
    status = run_guarded(BROKEN, folder)
    require(status == EXIT_OUT_OF_STEP, f"the broken job exited {status}, not {EXIT_OUT_OF_STEP}")
    reports = list(folder.glob("lockstep-*.json"))
    require(len(reports) == 1, f"the broken job left {len(reports)} reports")
    report = json.loads(reports[0].read_text())
    reports[0].unlink()
    require((report["verdict"], report["culprits"]) == ("mismatch", [0]), "the report is not against rank 0")
    lines = BROKEN.read_text().splitlines()
    shown = [lines[at["line"] - 1] for at in report["locations"] if Path(at["file"]).name == BROKEN.name]
    require(any("wait_for_everyone" in line for line in shown), "the report misses the faulty line")


def show_fix(folder: Path) -> None:
    heading("The fix")
    before, after = (script.read_text().splitlines(keepends=True) for script in (BROKEN, FIXED))
    sys.stdout.writelines(difflib.unified_diff(before, after, BROKEN.name, FIXED.name, n=1))
    heading("The fixed job, under the same guard")
    status = run_guarded(FIXED, folder)
    require(status == 0, f"the fixed job exited {status}")
    require((folder / "epoch3.pt").exists(), "the fixed job did not save its last checkpoint")
    require(not list(folder.glob("lockstep-*.json")), "the fixed job left a report")


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="demo-") as name:
        folder = Path(name)
        heading("Checking this environment. The first time, that builds the tap for this torch")
        require(run(["lockstep", "doctor"], folder) == 0, "this environment cannot be guarded")
        show_fault(folder)
        show_fix(folder)
    heading("To guard your own job, put `lockstep run` before its command")


if __name__ == "__main__":
    main()
