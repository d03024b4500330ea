"""A job's signal handler can raise wherever we wait. What it raises is the job's, and no failure of ours."""

from __future__ import annotations

import contextlib
import opcode
import signal
import traceback
from types import TracebackType


def _codes_of_handlers() -> set[object]:
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    handlers = [getattr(handler, "func", handler) for handler in handlers if callable(handler)]
    return {
        getattr(one, "__code__", None) for handler in handlers for one in (handler, type(handler).__call__)
    }


def reraise_if_from_handler(error: BaseException) -> None:
    codes = _codes_of_handlers()
    if any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__)):
        raise error


def is_raised_on_purpose_by_handler(error: BaseException) -> bool:
    """True for a handler's own `raise`, and not for an error in the save that it runs."""
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    if trace is None or (code := trace.tb_frame.f_code) not in _codes_of_handlers():
        return False
    return code.co_code[trace.tb_lasti] == opcode.opmap["RAISE_VARARGS"]


class SuppressOurs(contextlib.suppress):
    """As contextlib.suppress, for code that runs on the job's own thread."""

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        if error is not None:
            reraise_if_from_handler(error)
        return bool(super().__exit__(kind, error, trace))
