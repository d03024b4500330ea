"""Takes the guard from a Ray driver to its workers, which inherit the cluster's variables and not its own."""

from __future__ import annotations

import importlib.util
import os
import sys
from typing import Any

from . import _launcher
from ._signals import SuppressOurs


def set_hook() -> None:
    """ray.init() passes its runtime environment through this hook. A hook of the user's own comes first."""
    if os.environ.get("LOCKSTEP", "").lower() in ("1", "true", "yes", "on"):
        os.environ.setdefault("RAY_RUNTIME_ENV_HOOK", f"{__name__}.add_variables")


def install() -> None:
    """Call during `import torch`."""
    if "ray" in sys.modules or importlib.util.find_spec("ray"):
        set_hook()
    if _has_connected_without_us():
        cause = (
            "ray.init() has not passed LOCKSTEP on, so the workers are unguarded unless the cluster has it. "
            'Set LOCKSTEP=1 before Python starts, or pass runtime_env={"env_vars": {"LOCKSTEP": "1"}}'
        )
        _launcher.refuse_if_required(cause)
        _launcher.say(f"warning: {cause}")


def _has_connected_without_us() -> bool:
    ray: Any = sys.modules.get("ray")
    with SuppressOurs(Exception):  # Ray may be half imported.
        if ray is not None and ray.is_initialized():
            context = ray.get_runtime_context()
            is_driver = context.worker.mode == ray.SCRIPT_MODE
            return is_driver and "LOCKSTEP" not in context.runtime_env.get("env_vars", {})
    return False


def add_variables(runtime_env: dict[str, Any] | None) -> dict[str, Any]:
    ours = {name: value for name, value in os.environ.items() if name.startswith("LOCKSTEP")}
    # Ray puts these on its workers' command lines.
    ours.pop("LOCKSTEP_RUN_SECRET", None)
    # Workers run in a folder of Ray's.
    ours.setdefault("LOCKSTEP_RUN_FOLDER", os.getcwd())
    for name in ("LOCKSTEP_REPORT", "LOCKSTEP_HTML"):
        if ours.get(name):
            ours[name] = os.path.join(os.getcwd(), ours[name])
    given = dict(runtime_env or {})
    return {**given, "env_vars": {**ours, **(given.get("env_vars") or {})}}
