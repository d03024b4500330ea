"""Tells the threads that can do nothing of their own accord from those that might yet make a call."""

from __future__ import annotations

import sys
import traceback
from types import FrameType

# Their threads draw, log, upload or move batches, and make no collective call.
_NEVER_COMMUNICATE = tuple(
    f"{package}."
    for package in (
        *("tqdm", "rich", "loguru", "sentry_sdk", "opentelemetry", "codecarbon"),
        *("wandb", "tensorboard", "tensorboardX", "mlflow", "comet_ml", "clearml", "neptune", "aim"),
        *("swanlab", "trackio", "huggingface_hub", "torch_lockstep"),
        *("torch.utils.data._utils.pin_memory", "torch._inductor.compile_worker"),
    )
)
# Loops of the standard library that run none of the job's code.
_OWN_LOOPS = {
    ("multiprocessing.queues", "_feed"),
    ("multiprocessing.resource_sharer", "_serve"),
    ("multiprocessing.pool", "_handle_workers"),
    ("logging.handlers", "_monitor"),
}
# With one of these as its innermost frame, a thread waits for another to give it work, or to end.
_WAITS_FOR_WORK = {
    ("concurrent.futures.thread", "_worker"),
    ("multiprocessing.pool", "worker"),
    ("multiprocessing.pool", "_handle_tasks"),
    ("threading", "_shutdown"),
}


def _place(frame: FrameType) -> tuple[str, str]:
    return str(frame.f_globals.get("__name__")), frame.f_code.co_name


def _frames(innermost: FrameType) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(innermost)]


def _waits_with_no_timeout(frame: FrameType) -> bool:
    module, function = _place(frame)
    if module == "threading" and function in ("wait", "join", "_wait_for_tstate_lock"):
        return frame.f_locals.get("timeout", 0) in (None, -1)
    return (module, function) in _WAITS_FOR_WORK


def _runs_nothing_of_the_jobs(frame: FrameType) -> bool:
    """A pool's threads run the job's callbacks when a result comes, so they count while one is due."""
    if _place(frame) == ("multiprocessing.pool", "_handle_results"):
        return not frame.f_locals.get("cache", True)
    if _place(frame) == ("concurrent.futures.process", "wait_result_broken_or_wakeup"):
        return not getattr(frame.f_locals.get("self"), "pending_work_items", True)
    return _place(frame) in _OWN_LOOPS


def has_left_the_program(main_thread: FrameType) -> bool:
    """Whether Python is waiting for the other threads, before it runs the exit handlers."""
    return any(_place(frame) == ("threading", "_shutdown") for frame in _frames(main_thread))


def is_idle(innermost: FrameType) -> bool:
    """Whether the thread will make no call unless another thread of its process first wakes it."""
    frames = _frames(innermost)
    modules = [_place(frame)[0] for frame in frames]
    others = [name for name in modules if name.partition(".")[0] not in sys.stdlib_module_names]
    harmless = [name for name in others if f"{name}.".startswith(_NEVER_COMMUNICATE)]
    if harmless:  # A thread of the job's that waits inside such a package is woken by that package's own.
        return harmless == others
    return _waits_with_no_timeout(innermost) or (not others and any(map(_runs_nothing_of_the_jobs, frames)))
