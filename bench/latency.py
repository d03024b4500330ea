"""How much later a guarded job starts, and how soon after a fault its report is printed."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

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


def time_report(fault: str, verdict: str) -> float:
    torchrun = [BIN / "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=3"]
    command = [LOCKSTEP, "run", "--require", *torchrun, HERE / "faulty_job.py", fault]
    with tempfile.TemporaryDirectory() as folder:
        with subprocess.Popen(command, cwd=folder, env=environment(), stderr=subprocess.PIPE) as job:
            lines = [(time.monotonic(), line.decode(errors="replace")) for line in job.stderr]
        printed = [at for at, line in lines if f"error[{verdict}]" in line]
        if not printed:
            raise SystemExit("".join(line for _, line in lines) + f"no verdict {verdict} for {fault}")
        return printed[0] - float(Path(folder, "fault_time").read_text())


def report(scale: float) -> None:
    """time from a fault to the report on stderr, 3 ranks under torchrun; the slowest run counts"""
    times: dict[str, list[float]] = {fault: [] for fault in FAULTS}
    for _ in range(scaled(3, scale)):
        for fault, (verdict, _) in FAULTS.items():
            times[fault].append(time_report(fault, verdict))
    for fault, (_, target) in FAULTS.items():
        row(fault, max(times[fault]), "s", f"fastest {min(times[fault]):.3f} n={len(times[fault])}", target)
