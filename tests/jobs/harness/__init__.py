"""Runs real jobs from a test. The `lab` fixture is the way in:

    def test_a_lone_barrier(lab):
        script = lab.script('''
            if rank == 0:
                dist.barrier()  # <- here
            dist.all_reduce(torch.ones(1))
        ''')
        result = lab.run(guarded(forkrun(script, ranks=3)))
        result.assert_finding("mismatch", culprits=[0], marked_in=script)

Every run also fails if it leaves a process or a board behind.
"""

from harness.commands import (
    BIN,
    LOCKSTEP,
    PYTHON,
    ROOT,
    TORCH,
    forkrun,
    free_port,
    guarded,
    torchrun,
    with_mounts,
)
from harness.lab import Job, Lab, wait_until
from harness.result import Result

__all__ = [
    "BIN",
    "LOCKSTEP",
    "PYTHON",
    "ROOT",
    "TORCH",
    "Job",
    "Lab",
    "Result",
    "forkrun",
    "free_port",
    "guarded",
    "torchrun",
    "wait_until",
    "with_mounts",
]
