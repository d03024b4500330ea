"""Guards a distributed PyTorch job. There is nothing to call: use `lockstep run`, or set LOCKSTEP=1."""

import os
import sys

__all__ = ["recorded_calls"]


def recorded_calls() -> int:
    """Return how many calls this rank has recorded since init_process_group; 0 if it is unguarded."""
    from ._seat import current_seat

    seat = current_seat()
    return 0 if seat is None else seat.tap.recorded_calls() or 0


def _autoload() -> None:
    """Run by every `import torch`, which fails if this does. So it must be quick, and never raise."""
    switch = os.environ.get("LOCKSTEP", "")
    if switch.lower() in ("", "0", "false", "no", "off"):
        return
    try:
        if switch.lower() not in ("1", "true", "yes", "on"):
            raise ValueError(f"LOCKSTEP is {switch!r}, but must be 1 or 0")
        from . import _hooks

        _hooks.install()
    except Exception as error:
        print(f"lockstep: warning: this job runs unguarded: {error}", file=sys.stderr)
