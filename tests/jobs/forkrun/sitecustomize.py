"""Forks the ranks before the script starts, and stays behind as their launcher."""

import contextlib
import ctypes
import gc
import importlib
import os
import signal
import sys
import time
import traceback
from pathlib import Path

POLL_S = 0.1  # Both as in torchrun.
GRACE_S = 30

# What is slow to import, by a word that shows that a script will need it.
SLOW_IMPORTS = {
    "torch.optim": "torch._dynamo",
    "torch.compile": "torch._dynamo",
    "DistributedDataParallel": "torch._dynamo",
    "fully_shard": "torch.distributed.fsdp",
    "from accelerate": "accelerate",
    "import lightning": "lightning",
    "import torchmetrics": "torchmetrics",
    "from transformers": "transformers.trainer",
}


def preload(script):
    """Import what the script needs, and freeze it: sweeping it at exit would cost each rank a second."""
    # Once it is frozen, triton complains at length about leaks. Only a real GPU has any use for it.
    if not Path("/dev/nvidiactl").exists():
        sys.modules.setdefault("triton", None)
    text = Path(script).read_text(encoding="utf-8")
    gc.disable()
    for module in ["torch", *(module for word, module in SLOW_IMPORTS.items() if word in text)]:
        importlib.import_module(module)
        if sys.modules.get("triton") is None:
            gc.freeze()
    gc.enable()


def skip_torchs_destructors():
    """They are a third of what a short job costs. Exit handlers that are added after this still run."""
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)
    libc["__cxa_atexit"](libc.fflush, None, None)


def pause_before_teardown():
    """Gloo jobs on torch 2.6 now and then hang in teardown, unguarded too. Let its threads finish first."""
    dist = sys.modules["torch.distributed"]
    destroy = dist.destroy_process_group

    def destroy_process_group(*args, **kwargs):
        time.sleep(0.3)
        return destroy(*args, **kwargs)

    dist.destroy_process_group = destroy_process_group


def end(pids, signum):
    for signal_to_send in (signum, signal.SIGKILL):
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal_to_send)
        deadline = time.monotonic() + GRACE_S
        while pids and time.monotonic() < deadline:
            time.sleep(0.01)
            pids = [pid for pid in pids if os.waitpid(pid, os.WNOHANG)[0] == 0]


def supervise(ranks):
    """Wait for the ranks, given by pid. When one fails, or on a signal, end the rest."""
    received = []
    for signum in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signum, lambda signum, _: received.append(signum))
    while ranks and not received:
        time.sleep(POLL_S)
        for pid in list(ranks):
            ended, status = os.waitpid(pid, os.WNOHANG)
            rank = ranks.pop(pid) if ended else None
            if status:
                print(f"forkrun: rank {rank} exited {os.waitstatus_to_exitcode(status)}", file=sys.stderr)
                end(list(ranks), signal.SIGTERM)
                return 1
    if received:
        end(list(ranks), received[0])
        return 128 + received[0]
    return 0


def launch(size):
    """Returns in each rank, and never in the launcher."""
    preload(sys.argv[0])
    if sys.modules["torch"].__version__ < "2.7":
        pause_before_teardown()
    place = os.environ.pop("FORKRUN_PLACE", f"0 0 {size} 127.0.0.1")
    host, first_rank, world_size, master = place.split()
    os.environ.update(
        WORLD_SIZE=world_size,
        LOCAL_WORLD_SIZE=str(size),
        GROUP_RANK=host,
        MASTER_ADDR=master,
        TORCHELASTIC_RUN_ID="none",
        TORCHELASTIC_RESTART_COUNT="0",
        TORCHELASTIC_USE_AGENT_STORE="True",
    )
    ranks = {}
    port_in, port_out = os.pipe()
    for local_rank, rank in enumerate(range(int(first_rank), int(first_rank) + size)):
        pid = os.fork()
        if pid == 0:
            os.setsid()
            os.close(port_out)
            port = int(os.read(port_in, 5))
            os.close(port_in)
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(local_rank), MASTER_PORT=str(port))
            if os.environ.get("FORKRUN_QUICK_EXIT"):
                skip_torchs_destructors()
            sys.modules["torch"].seed()  # As in a new process, each rank draws its own numbers.
            return
        ranks[pid] = rank

    # The store has a thread, so it starts only after the last fork.
    dist = sys.modules["torch.distributed"]
    port = int(os.environ.get("MASTER_PORT", 0))
    if host == "0":
        store = dist.TCPStore(master, port, is_master=True, wait_for_workers=False)
        port = store.port
    os.write(port_out, b"%5d" % port * size)
    os._exit(supervise(ranks))


if "FORKRUN" in os.environ:
    try:
        launch(int(os.environ.pop("FORKRUN")))
    except Exception:
        # Python would shrug this off, and run the script in the launcher.
        traceback.print_exc()
        os._exit(2)
