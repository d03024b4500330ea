"""The few settings that ranks act on. The monitor reads them all, and checks them for the ranks."""

from __future__ import annotations

import os
import re
from datetime import timedelta

_SECONDS_PER_UNIT = {"": 1, "s": 1, "m": 60, "h": 3600}


def holds_calls() -> bool:
    return os.environ.get("LOCKSTEP_ON_FAULT") != "report"


def guard_required() -> bool:
    return os.environ.get("LOCKSTEP_REQUIRE", "").lower() in ("1", "true", "yes", "on")


def forced_timeout() -> timedelta | None:
    match = re.fullmatch(r"([0-9]+\.?[0-9]*|\.[0-9]+)([smh]?)", os.environ.get("LOCKSTEP_TIMEOUT", ""))
    seconds = float(match[1]) * _SECONDS_PER_UNIT[match[2]] if match else 0
    return timedelta(seconds=seconds) if 0 < seconds <= 1e9 else None


def attempt() -> str:
    """Tell an elastic restart from the attempts before it."""
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
