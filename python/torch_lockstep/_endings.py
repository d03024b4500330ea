"""Notes how a rank's program ends. No one hook sees every way, so there are several."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import threading
from typing import TYPE_CHECKING, Any

from ._signals import SuppressOurs

if TYPE_CHECKING:
    from ._seat import Seat

# Taken early, as trackers put functions of their own in these places.
_EXIT, _SUDDEN_EXIT = sys.exit, os._exit


def _seat() -> Seat | None:
    # The rest of the package is imported only by processes that make a group.
    module = sys.modules.get("torch_lockstep._seat")
    return module.current_seat() if module is not None else None


def _note_uncaught_error() -> None:
    if seat := _seat():
        with SuppressOurs(Exception):
            seat.note_uncaught_error()


def _before_exit(status: Any) -> None:
    """mp.spawn, like many scripts, catches the error and exits from the handler."""
    if (seat := _seat()) and threading.current_thread() is threading.main_thread():
        with SuppressOurs(Exception):
            seat.note_exit_call(sys._getframe().f_back)


def _before_sudden_exit(status: Any) -> None:
    """Without this, a rank that multiprocessing forked could not be told from one that was killed."""
    if status:
        _note_uncaught_error()
    if seat := _seat():
        with SuppressOurs(Exception):
            seat.tap.note_exit(status)


class _LastExitHandler:
    """Older exit handlers run after this one, and may communicate. Python drops them all last."""

    has_run = False

    def __call__(self) -> None:
        self.has_run = True
        _note_uncaught_error()

    def __del__(self) -> None:
        if not self.has_run:  # atexit._clear()
            return
        if seat := _seat():
            seat.finish()
        elif os.getpid() == 1:
            from . import _container

            _container.outlast_monitors()


def watch_exit_handlers() -> None:
    atexit.register(_LastExitHandler())


@functools.cache
def watch_exits() -> None:
    from ._native import load_tap

    load_tap().watch_exits(_EXIT, _before_exit, _SUDDEN_EXIT, _before_sudden_exit)
    # Unlike atexit, this runs before Python waits for the other threads.
    with contextlib.suppress(AttributeError, RuntimeError):
        threading._register_atexit(_note_uncaught_error)  # type: ignore[attr-defined]
