"""This process's seat on one board: it starts the monitor, answers it, and tells it what Python knows."""

from __future__ import annotations

import _thread
import contextlib
import enum
import json
import os
import platform
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

from . import _describe, _launcher, _settings
from ._describe import Json
from ._native import Tap
from ._signals import SuppressOurs, reraise_if_from_handler

LinkPlan = contextlib.AbstractContextManager[tuple[dict[str, str], list[int]]]

_PATIENCE_WITH_ABORT_S = 10
_LIBRARIES = (
    "torch",
    "accelerate",
    "transformers",
    "trl",
    "deepspeed",
    "lightning",
    "pytorch_lightning",
    "ray",
)


class Page(enum.IntEnum):
    """As board::PageName."""

    IDENTITY = 0
    FATE = 1
    THREADS = 2


class Seat:
    def __init__(self, tap: Tap, name: str, world_size: int, rank: int) -> None:
        """Take the seat, or raise OSError."""
        global _current
        self.tap = tap
        self.board = tap.attach(name, world_size, rank, _settings.holds_calls())
        self.ignored_timeouts: list[Json] = []
        self._fate: Json = {}
        self._may_answer = _thread.allocate_lock()
        self._may_abort = _thread.allocate_lock()
        self._released: set[int] = set()
        self.write_identity()
        _current = self

    def start_monitor(self, link: LinkPlan | None = None) -> None:
        """Start the board's monitor unless another rank does, and answer its requests. Raises OSError."""
        if self.tap.claim_monitor():
            try:
                with link or contextlib.nullcontext(({}, [])) as (variables, descriptors):
                    # It forks once it is ready, so this returns at once and leaves the rank no child.
                    subprocess.run(
                        [_launcher.MONITOR, self.board, str(os.getpid())],
                        stdin=subprocess.DEVNULL,
                        stdout=subprocess.DEVNULL,
                        stderr=_launcher.monitors_stderr(),
                        env=os.environ | variables,
                        pass_fds=descriptors,
                        start_new_session=True,
                        check=True,
                    )
            except (OSError, subprocess.CalledProcessError) as error:
                is_first = self.tap.stand_down()
                reraise_if_from_handler(error)
                if not is_first:
                    return  # A peer has given up meanwhile, said so, and taken the board away.
                raise OSError(f"cannot start the monitor: {error}") from error
        # Not a threading.Thread: scripts list and join those.
        _thread.start_new_thread(self._answer_requests, ())

    def finish(self) -> None:
        """Call after the exit handlers. Python next kills threads that want the GIL, which in C++ aborts."""
        self._may_answer.acquire(timeout=1)
        self._may_abort.acquire(timeout=_PATIENCE_WITH_ABORT_S)
        self.update_fate(finished_at=time.monotonic_ns(), may_go_on=True)

    def leave(self) -> None:
        global _current
        self.update_fate(moved_on=True)
        self.tap.detach()
        _current = None

    def update_fate(self, **facts: Any) -> None:
        self._fate.update(facts)
        self.write_identity()
        if not self._write(Page.FATE, self._fate) and self._fate.get("exception"):
            self._fate["exception"]["earlier"] = []
            self._write(Page.FATE, self._fate)

    def note_exception(self, error: BaseException | None) -> None:
        """Keep what the rank is failing with, and the time at which it first was."""
        if described := _describe.exception(error):
            # First, because what a rank raises after its backend has failed is an effect of that.
            self._note_backend_errors()
            self.update_fate(
                exception=described, failing_at=self._fate.get("failing_at") or time.monotonic_ns()
            )

    def note_uncaught_error(self) -> None:
        """Call only when the main thread has left the program. Until then, an error may be survived."""
        if not self._fate.get("raised") and (error := _describe.uncaught_error()):
            self.note_exception(error)
            self.update_fate(raised=True)

    def note_exit_call(self, caller: FrameType | None) -> None:
        self.note_exception(sys.exc_info()[1])
        self.update_fate(exit_stack=_describe.stack_of(caller))

    def write_identity(self) -> None:
        versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
        identity = {
            "program": os.path.basename(sys.argv[0]) if sys.argv else "",
            "device": self.tap.device() or "",
            "versions": {
                "python": platform.python_version(),
                **{k: str(v) for k, v in versions.items() if v},
            },
            "ignored_timeouts": self.ignored_timeouts,
        }
        self._write(Page.IDENTITY, identity)

    def _write(self, page: Page, content: Json) -> bool:
        return bool(
            self.tap.write_page(page, json.dumps(content, ensure_ascii=False).encode(errors="replace"))
        )

    def _answer_requests(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        seen: int | None = 0
        while seen is not None and _current is self:
            seen = self.tap.await_request(seen)
            if seen is None or _current is not self:
                return
            if seen < 0:
                if self.tap.stand_down():
                    _launcher.warn_unguarded("its monitor was killed")
                return
            # A failure here would print a traceback into a healthy job; the monitor copes with silence.
            with self._may_answer, contextlib.suppress(Exception):
                self._note_backend_errors()
                self._write_threads(seen)
                self._release_barrier()

    def _write_threads(self, request: int) -> None:
        self.write_identity()
        threads = _describe.threads()
        if threads and threads[0]["has_left"]:  # A pool's exit handler may be keeping ours from running.
            self.note_uncaught_error()
        page = {"request": request, "children": _describe.child_processes()}
        if not self._write(Page.THREADS, {**page, "threads": threads, "complete": True}):
            self._write(Page.THREADS, {**page, "threads": threads[:1], "complete": False})

    def _note_backend_errors(self) -> None:
        for group, backend in _device_backends():
            with SuppressOurs(AttributeError, RuntimeError):  # get_error came with torch 2.7.
                if error_type := int(backend.get_error()):
                    self.tap.note_backend_error(group, error_type)

    def _release_barrier(self) -> None:
        handle = self.tap.group_to_release()
        if handle and handle not in self._released:
            self._released.add(handle)
            # On a thread of its own: an abort can hang, and the monitor must still be answered.
            _thread.start_new_thread(self._abort, (handle,))

    def _abort(self, handle: int) -> None:
        with self._may_abort, contextlib.suppress(Exception):
            for group, backend in _device_backends():
                if group == handle:
                    backend.abort()


def _device_backends() -> Iterator[tuple[int, Any]]:
    """Yield each group's handle with its backend for GPUs."""
    from torch.distributed.distributed_c10d import _world

    groups: list[Any] = list(_world.pg_map)
    for group in groups:
        backends = []
        with SuppressOurs(AttributeError, RuntimeError):
            backends = [group._get_backend(device) for device in group._device_types if device.type == "cuda"]
        for backend in backends:
            yield group._id(), backend


_current: Seat | None = None


def current_seat() -> Seat | None:
    return _current


def _forget_parents_seat() -> None:
    global _current
    _current = None


os.register_at_fork(after_in_child=_forget_parents_seat)
