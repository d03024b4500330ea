"""Moves a case from Gloo to NCCL by rewriting its text. Every line keeps its number."""

import importlib.util

GLOO_ONLY = {
    "async_two_groups_opposite_order": "this order can deadlock on NCCL",
    "background_thread_breaks_cycle": "NCCL cannot send past a pending recv",
    "dataloader_fork_workers": "forked workers cannot read CUDA tensors",
    "irecv_pending_at_exit": "NCCL cannot leave a recv pending",
    "monitored_barrier_finds_peer_gone": "only Gloo has monitored_barrier",
}

REWRITES = {
    '"gloo"': '"nccl"',
    '"cpu"': '"cuda"',
    "cpu=True": "cpu=False",
    "torch.Generator()": 'torch.Generator("cuda")',
}

# NCCL refuses two ranks on one GPU, unless it takes them for ranks of different hosts.
SETUP = """\
import os
import torch

rank, gpus = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
if int(os.environ["WORLD_SIZE"]) > gpus:
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
torch.cuda.set_device(rank % gpus)
"""


def obstacle(script, case, gpus):
    """Why the case cannot run on NCCL here, or None."""
    missing = [name for name in case["needs"] if importlib.util.find_spec(name) is None]
    if missing:
        return f"{missing[0]} is not installed"
    if "lightning" in case["needs"] and gpus < case["ranks"]:
        return "Lightning needs a GPU for each rank"
    return GLOO_ONLY.get(script.stem)


def move(script, case, folder):
    text = script.read_text().partition("\n")[2]
    for old, new in REWRITES.items():
        text = text.replace(old, new)
    # These libraries move the tensors themselves, and their samplers must stay on the CPU.
    placed = {"lightning", "transformers"} & set(case["needs"])
    (folder / "on_gpu.py").write_text(SETUP + ("" if placed else 'torch.set_default_device("cuda")\n'))
    moved = folder / script.name
    moved.write_text(f"import on_gpu\n{text}")
    return moved
