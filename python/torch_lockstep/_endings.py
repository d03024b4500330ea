"""Notes how a rank's program ends. No one hook sees every way, so there are several."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from types import TracebackType
from typing import Any, NoReturn

from . import _describe
from ._seat import current_seat


def _note_uncaught(error: BaseException | None) -> None:
    seat = current_seat()
    interactive = sys.flags.inspect or hasattr(sys, "ps1")
    if seat is not None and error is not None and not interactive:
        with contextlib.suppress(Exception):
            seat.note_exception(error)
            seat.update_fate(raised=True)


def _note_main_thread_done() -> None:
    # For when another library has replaced sys.excepthook. pytest sets last_value too, and goes on; only
    # an exception that nothing caught has a traceback that starts in the main module.
    error = getattr(sys, "last_value", None)
    trace = getattr(error, "__traceback__", None)
    if trace is not None and trace.tb_frame.f_globals.get("__name__") in ("__main__", "runpy"):
        _note_uncaught(error)


@functools.cache
def install() -> None:
    previous_hook = sys.excepthook
    plain_exit = sys.exit

    def excepthook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        # Afterwards, because the hook may be a debugger in which the user wants to stay.
        try:
            previous_hook(kind, error, trace)
        finally:
            _note_uncaught(error)

    # mp.spawn, like many scripts, catches the error and exits from the handler.
    @functools.wraps(plain_exit)
    def noted_exit(status: Any = None, /) -> NoReturn:
        seat = current_seat()
        if seat is not None and threading.current_thread() is threading.main_thread():
            with contextlib.suppress(Exception):
                seat.note_exception(sys.exc_info()[1])
                seat.update_fate(exit_stack=_describe.stack_of(sys._getframe(1)))
        plain_exit(status)

    sys.excepthook = excepthook
    sys.exit = noted_exit
    # Unlike atexit, this runs before Python waits for the other threads.
    with contextlib.suppress(AttributeError, RuntimeError):
        threading._register_atexit(_note_main_thread_done)  # type: ignore[attr-defined]
