"""Jobs on torch's own NCCL backend: on the stand-in of tests/standin, or with --gpu on real GPUs."""

import functools
import importlib.util
import os
import subprocess
import textwrap

import pytest

from harness import cases
from harness.commands import PYTHON, ROOT, TORCH, forkrun, guarded
from harness.lab import TIME_LIMIT_S

IS_NCCL2 = TORCH >= (2, 16)
# On a GPU that the tests share, NCCL takes seconds to connect. That must not be the stall that is found.
CONNECT_ON_GPU_S = 7

CANNOT_RUN = {
    "async_two_groups_opposite_order": "on NCCL this order blocks while the ranks connect",
    "background_thread_breaks_cycle": "NCCL cannot send past a pending recv",
    "dataloader_fork_workers": "forked workers cannot read CUDA tensors",
    "irecv_pending_at_exit": "NCCL cannot leave a recv pending",
    "monitored_barrier_finds_peer_gone": "only Gloo has monitored_barrier",
}
if IS_NCCL2:
    CANNOT_RUN["members_only_new_group"] = "nccl2 waits for non-members in new_group"
else:
    CANNOT_RUN["reconfigure_after_a_rank_leaves"] = "ProcessGroupNCCL cannot reconfigure"

# What a report advises for a kernel's error, which CUDA would otherwise raise on a later line.
TO_FIND_THE_KERNEL = {"CUDA_LAUNCH_BLOCKING": 1, "TORCH_NCCL_RETHROW_CUDA_ERRORS": 0}

REWRITES = {
    '"gloo"': '"nccl"',
    '"cpu"': '"cuda"',
    "cpu=True": "cpu=False",
    "torch.Generator()": 'torch.Generator("cuda")',
}

# NCCL refuses two ranks on one GPU, unless it takes them for ranks of different hosts.
CHOOSE_GPU = """\
import os
import torch

if int(os.environ["WORLD_SIZE"]) > torch.cuda.device_count() or "HOST_FOR_EACH_RANK" in os.environ:
    os.environ.update(NCCL_HOSTID="rank" + os.environ["RANK"], NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
torch.cuda.set_device(device)
"""

HELPERS = """
def ones(count=1):
    return torch.ones(count, device=device)


def connect(group=None):
    # A group's first call blocks the CPU while NCCL connects the ranks. Later calls do not.
    dist.all_reduce(ones(), group=group)
    torch.cuda.synchronize()


def connect_pair():
    for call in (dist.send, dist.recv) if rank == 0 else (dist.recv, dist.send):
        call(ones(), 1 - rank)
    torch.cuda.synchronize()


def set_timeout(seconds):
    from datetime import timedelta

    c10d = dist.distributed_c10d
    getattr(c10d, "set_timeout", c10d._set_pg_timeout)(timedelta(seconds=seconds))


def capture(*calls):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    return graph


"""


@functools.cache
def _standin_environment():
    env = {"PATH": os.environ["PATH"], "PYTHON": str(PYTHON), "STANDIN_ARITHMETIC": "1"}
    printed = subprocess.run(
        [ROOT / "tests/standin/run", "env", "-0"], env=env, capture_output=True, text=True
    )
    assert printed.returncode == 0, printed.stderr
    found = dict(setting.split("=", 1) for setting in printed.stdout.split("\0") if setting)
    return {name: found[name] for name in found.keys() - {"PATH", "PWD", "OLDPWD", "SHLVL", "_"}}


class Nccl:
    def __init__(self, lab, is_real, fork_server=None):
        self._lab = lab
        self._fork_server = fork_server
        self.is_real = is_real
        self._connect_s = CONNECT_ON_GPU_S if is_real else 0

    def environment(self, **variables):
        """A test that sets a variable of the stand-in's is skipped on GPUs."""
        # The watchdogs wait this long for a dump before they end the process: 15 s or 60 s by default.
        variables = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 2000 if IS_NCCL2 else 500, **variables}
        variables["TORCH_FR_DUMP_TEMP_FILE"] = self._lab.scratch / "trace_"
        if not self.is_real:
            return {**_standin_environment(), "STANDIN_DIR": self._lab.scratch, **variables}
        if any(name.startswith("STANDIN_") for name in variables):
            pytest.skip("only the stand-in can be made to do this")
        return variables

    def for_batch(self):
        """Variables for many jobs at once, which move values by copies alone."""
        return self.environment(STANDIN_WAIT="sleep", STANDIN_ARITHMETIC_LIBRARY=None, PYTHONPATH=None)

    def script(self, body, init=""):
        """As Lab.script, on NCCL, with HELPERS and a connected default group unless `init` is None.

        `init` holds more arguments for init_process_group.
        """
        start = f'dist.init_process_group("nccl", {init})\nconnect()\n' if init is not None else ""
        names = f'rank, CONNECT_S = int(os.environ["RANK"]), {self._connect_s}\n'
        text = CHOOSE_GPU + names + HELPERS + start + textwrap.dedent(body)
        return self._lab.script(text, init=False)

    def start(self, script, *options, ranks=2, guard=True, **variables):
        """The stall options are raised by the script's CONNECT_S."""
        options = [
            float(word) + self._connect_s if before.startswith("--stall-") else word
            for before, word in zip(("", *options), options, strict=False)
        ]
        command = forkrun(script, ranks=ranks)
        if self._fork_server and guard:
            variables["FORKRUN_SERVER"] = self._fork_server(**_standin_environment()).address
        return self._lab.start(
            guarded(command, *options) if guard else command, env=self.environment(**variables)
        )

    def run(self, script, *options, **settings):
        return self.start(script, *options, **settings).finish(limit=70 if self.is_real else TIME_LIMIT_S)

    def move(self, script):
        """Rewrite a case for NCCL and CUDA, or skip the test. Every line keeps its number."""
        case = cases.expectation(script)
        for name in case["needs"]:
            if importlib.util.find_spec(name) is None:
                pytest.skip(f"{name} is not installed")
        if reason := self._obstacle_to(script, case):
            pytest.skip(reason)
        heading, _, text = script.read_text().partition("\n")
        for old, new in REWRITES.items():
            text = text.replace(old, new)
        if "split_group" in text:  # ProcessGroupNCCL splits only a communicator that it made eagerly.
            text = text.replace('("nccl", ', '("nccl", device_id=on_gpu.device, ')
        # These libraries move the tensors themselves, and their samplers must stay on the CPU.
        is_placed = {"lightning", "transformers"} & set(case["needs"])
        folder = self._lab.folder
        (folder / "on_gpu.py").write_text(
            CHOOSE_GPU + ("" if is_placed else 'torch.set_default_device("cuda")\n')
        )
        moved = folder / script.name
        moved.write_text(f"import on_gpu  {heading}\n{text}")
        return moved

    def _obstacle_to(self, script, case):
        if self.is_real and {"accelerate", "lightning", "transformers"} & set(case["needs"]):
            import torch

            if torch.cuda.device_count() < case["ranks"]:
                return "its library needs a GPU for each rank"
        return CANNOT_RUN.get(script.stem)
