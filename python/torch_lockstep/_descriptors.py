"""Copes with a job that has closed descriptor 0, 1 or 2. The next file or socket then gets that number."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterator

from ._signals import SuppressOurs


def _socket_on_stderr() -> int | None:
    with SuppressOurs(OSError):
        status = os.fstat(2)
        return status.st_ino if stat.S_ISSOCK(status.st_mode) else None
    return None


# This runs during `import torch`, before any backend has a socket.
_SOCKET_AT_START = _socket_on_stderr()


def has_stderr() -> bool:
    """Tell stderr from a file or a socket of the job's that has only taken its number."""
    with SuppressOurs(OSError):
        mode = os.fstat(2).st_mode
        # Python's own files are closed on exec, but Gloo's sockets and its epoll are not.
        if stat.S_ISSOCK(mode):
            return _socket_on_stderr() == _SOCKET_AT_START
        return os.get_inheritable(2) and (stat.S_ISREG(mode) or stat.S_ISFIFO(mode) or stat.S_ISCHR(mode))
    return False


@contextlib.contextmanager
def standard_slots_held() -> Iterator[None]:
    """Keep what is opened meanwhile off 0, 1 and 2, as src/os/standard_slots.h does."""
    with contextlib.ExitStack() as fillers:
        with SuppressOurs(OSError):
            while (filler := os.open(os.devnull, os.O_PATH)) <= 2:
                fillers.callback(os.close, filler)
            os.close(filler)
        yield
