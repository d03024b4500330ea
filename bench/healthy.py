"""Whether the guard harms generated healthy jobs, on seeds that were never used before."""

import os
import secrets
import shutil
import sys
import tempfile
from pathlib import Path

from table import row, scaled
from world import HERE

sys.path.insert(0, str(HERE.parent / "tests/jobs"))

from harness import Lab
from harness.compared_jobs import compare
from harness.nccl import Nccl


def healthy(scale: float) -> None:
    """generated healthy jobs that end otherwise than unguarded; half on Gloo, half on the stand-in"""
    for backend in ("gloo", "nccl"):
        root = Path(tempfile.mkdtemp(prefix="bench-"))
        lab = Lab(root, os.environ.get("LOCKSTEP_CACHE"))
        first = secrets.randbelow(10**9)
        seeds = range(first, first + scaled(500, scale))
        variables = Nccl(lab, is_real=False).for_batch() if backend == "nccl" else {}
        found = compare(lab, seeds, backend, variables)
        shutil.rmtree(lab.scratch)
        note = f"of {len(seeds)} from seed {first}; {len(found.failed_unguarded)} failed unguarded"
        row(f"{backend}: harmed", len(found.harmed), "jobs", note, target=0)
        if found.harmed or found.failed_unguarded:
            print(f"  see {lab.folder}: harmed {found.harmed}, failed unguarded {found.failed_unguarded}")
        else:
            shutil.rmtree(root)
