"""Command lines, as lists that nest: guarded(forkrun(script, ranks=2), "--grace", "1")."""

import contextlib
import functools
import importlib.metadata
import secrets
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
PYTHON = Path(sys.executable)
BIN = PYTHON.parent
LOCKSTEP = BIN / "lockstep"
TORCH = tuple(map(int, importlib.metadata.version("torch").split(".")[:2]))


def guarded(command, *options):
    return [LOCKSTEP, "run", *options, "--", *command]


def forkrun(script, *arguments, ranks=2):
    """The quick launcher. Use it unless the launcher is what the test is about."""
    return [PYTHON, ROOT / "tests/jobs/forkrun", ranks, script, *arguments]


def torchrun(script, *arguments, ranks=2, options=("--standalone", "--local-addr=127.0.0.1")):
    return [BIN / "torchrun", *options, f"--nproc-per-node={ranks}", script, *arguments]


def free_port():
    """Below the ports that the kernel hands out, one of which another job could get meanwhile."""
    while True:
        port = 10000 + secrets.randbelow(20000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


@functools.cache
def _can_mount():
    probe = ["unshare", "--mount", "mount", "-t", "tmpfs", "tmpfs", "/dev/shm"]
    return subprocess.run(probe, capture_output=True).returncode == 0


def with_mounts(setup, command):
    """Run the shell line `setup`, then the command, in a mount namespace of their own."""
    if not _can_mount():
        pytest.skip("needs the right to mount in a new namespace")
    return ["unshare", "--mount", "sh", "-ec", f'{setup}\nexec "$@"', "sh", *command]
