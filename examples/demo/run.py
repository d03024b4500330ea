"""Run a broken training job under the guard, then its fixed twin. Exits 0 only if both behave."""

import argparse
import difflib
import json
import os
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
RANKS = 3
EXIT_OUT_OF_STEP = 86
TIMEOUT_S = 120  # Should the guard miss the fault, the demo fails after this, not after half an hour.


@dataclass
class Demo:
    broken: Path
    symptom: str
    faulty_call: str
    runs_on: str
    before_command: tuple[str, ...] = ()
    before_script: tuple[str, ...] = ()

    @property
    def fixed(self) -> Path:
        return self.broken.with_stem(f"{self.broken.stem}_fixed")


def on_gloo() -> Demo:
    return Demo(HERE / "train.py", "hangs at its first checkpoint", "wait_for_everyone", "Gloo, on the CPU")


def on_nccl() -> Demo:
    import torch

    demo = Demo(HERE / "ddp.py", "hangs after its first epoch", "all_reduce", "torch's NCCL backend, on ")
    gpus = torch.cuda.device_count()
    if gpus == 0:
        demo.runs_on += "the stand-in for CUDA and NCCL, as this machine has no GPU"
        standin = str(HERE.parents[1] / "tests/standin/run")
        # An empty CUDA_VISIBLE_DEVICES would hide the stand-in's GPUs too.
        variables = ("-uCUDA_VISIBLE_DEVICES", f"PYTHON={sys.executable}", "STANDIN_ARITHMETIC=1")
        demo.before_command = ("env", *variables, standin)
        return demo
    demo.runs_on += f"{min(gpus, RANKS)} x {torch.cuda.get_device_name()}"
    if gpus < RANKS:
        # NCCL refuses two ranks on one GPU, unless it takes them for ranks of different hosts.
        apart = 'NCCL_HOSTID=rank$RANK NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 exec "$0" "$@"'
        demo.before_script = ("--no-python", "sh", "-c", apart, sys.executable)
    return demo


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


def run_guarded(demo: Demo, script: Path, folder: Path) -> int:
    torchrun = ["torchrun", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={RANKS}"]
    job = [*torchrun, *demo.before_script, str(script), f"--timeout={TIMEOUT_S}"]
    return run([*demo.before_command, "lockstep", "run", *job], folder)


def show_fault(demo: Demo, folder: Path) -> None:
    heading(f"A job that, unguarded, {demo.symptom} until the timeout")
    status = run_guarded(demo, demo.broken, folder)
    require(status == EXIT_OUT_OF_STEP, f"the broken job exited {status}, not {EXIT_OUT_OF_STEP}")
    reports = list(folder.glob("lockstep-*.json"))
    require(len(reports) == 1, f"the broken job left {len(reports)} reports")
    report = json.loads(reports[0].read_text())
    reports[0].unlink()
    require((report["verdict"], report["culprits"]) == ("mismatch", [0]), "the report is not against rank 0")
    lines = demo.broken.read_text().splitlines()
    shown = [lines[at["line"] - 1] for at in report["locations"] if Path(at["file"]).name == demo.broken.name]
    require(any(demo.faulty_call in line for line in shown), "the report misses the faulty line")


def show_fix(demo: Demo, folder: Path) -> None:
    heading("The fix")
    before, after = (script.read_text().splitlines(keepends=True) for script in (demo.broken, demo.fixed))
    sys.stdout.writelines(difflib.unified_diff(before, after, demo.broken.name, demo.fixed.name, n=1))
    heading("The fixed job, under the same guard")
    status = run_guarded(demo, demo.fixed, folder)
    require(status == 0, f"the fixed job exited {status}")
    require((folder / "epoch3.pt").exists(), "the fixed job did not save its last checkpoint")
    require(not list(folder.glob("lockstep-*.json")), "the fixed job left a report")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nccl", action="store_true", help="a DDP job on NCCL, not Accelerate on Gloo")
    demo = on_nccl() if parser.parse_args().nccl else on_gloo()
    with tempfile.TemporaryDirectory(prefix="demo-") as name:
        folder = Path(name)
        heading("Checking this environment. The first time, that builds the tap for this torch")
        require(run(["lockstep", "doctor"], folder) == 0, "this environment cannot be guarded")
        heading(f"These jobs use {demo.runs_on}")
        show_fault(demo, folder)
        show_fix(demo, folder)
    heading(f"Both jobs used {demo.runs_on}.\n     To guard your own, put `lockstep run` before its command")


if __name__ == "__main__":
    main()
