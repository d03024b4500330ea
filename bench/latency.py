"""How much later a guarded job starts, and how soon after a fault its report is printed."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from table import median_row, row, scaled
from world import BIN, HERE, LOCKSTEP, environment

# For each fault of faulty_job.py: the verdict, and the target in seconds.
FAULTS = {
    "mismatch": ("mismatch", 1),
    "left": ("missing", 2),
    "raised": ("rank_failed", 2),
    "killed": ("rank_failed", 2),
    "deadlock": ("deadlock", 5),
}
# The same for faulty_nccl_job.py.
NCCL_FAULTS = {
    "mismatch": ("mismatch", 1),
    "graphs": ("mismatch", 1),
    "orders": ("deadlock", 5),
    "receives": ("deadlock", 5),
}


def time_startup(prefix: list[str | Path]) -> tuple[float, float]:
    """Seconds until the command runs, and from torch's plug-ins to the end of the first call."""
    with tempfile.TemporaryDirectory() as folder:
        start = time.monotonic()
        command = [*prefix, sys.executable, HERE / "starting_job.py"]
        job = json.loads(subprocess.check_output(command, cwd=folder, env=environment()).splitlines()[-1])
    return job["started"] - start, job["first_call"] - job["imported"]


def startup(scale: float) -> None:
    """time that `lockstep run` adds before the first collective, with the tap cached"""
    prefix, rank = [], []
    for _ in range(scaled(10, scale)):
        plain, guarded = time_startup([]), time_startup([LOCKSTEP, "run", "--require"])
        prefix.append(guarded[0] - plain[0])
        rank.append(guarded[1] - plain[1])
    median_row("before the command starts", prefix, "s")
    median_row("in the ranks", rank, "s")
    median_row("together", [sum(pair) for pair in zip(prefix, rank, strict=True)], "s", target=0.2)


def time_report(
    fault: str, verdict: str, job_file: str = "faulty_job.py", before: Sequence[str] = ()
) -> float:
    torchrun = [BIN / "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=3"]
    command = [*before, LOCKSTEP, "run", "--require", *torchrun, HERE / job_file, fault]
    with tempfile.TemporaryDirectory() as folder:
        with subprocess.Popen(command, cwd=folder, env=environment(), stderr=subprocess.PIPE) as job:
            lines = [(time.monotonic(), line.decode(errors="replace")) for line in job.stderr]
        printed = [at for at, line in lines if f"error[{verdict}]" in line]
        if not printed:
            raise SystemExit("".join(line for _, line in lines) + f"no verdict {verdict} for {fault}")
        return printed[0] - float(Path(folder, "fault_time").read_text())


def report(scale: float) -> None:
    """time from a fault to the report on stderr, 3 ranks under torchrun; the slowest run counts"""
    show_times(FAULTS, scaled(3, scale))


def nccl_report(scale: float) -> None:
    """the same on torch's NCCL backend"""
    import torch

    before = []
    if not torch.cuda.is_available():
        print("  on the stand-in, as this machine has no GPU")
        before = ["env", f"PYTHON={sys.executable}", str(HERE.parent / "tests/standin/run")]
    show_times(NCCL_FAULTS, scaled(3, scale), job_file="faulty_nccl_job.py", before=before)


def show_times(faults: dict[str, tuple[str, int]], runs: int, **job: Any) -> None:
    times: dict[str, list[float]] = {fault: [] for fault in faults}
    for _ in range(runs):
        for fault, (verdict, _) in faults.items():
            times[fault].append(time_report(fault, verdict, **job))
    for fault, (_, target) in faults.items():
        row(fault, max(times[fault]), "s", f"fastest {min(times[fault]):.3f} n={len(times[fault])}", target)
