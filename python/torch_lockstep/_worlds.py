"""Finds the board that this rank shares with the others on its host, and seats it there.

The ranks agree on a random name through the job's own store, so two jobs can never meet. While
init_process_group runs there may be no store yet; the ranks then wait on a board of their own, the
lobby, named after the address at which they are meeting.
"""

from __future__ import annotations

import hashlib
import itertools
import os
from typing import Any

from . import _endings, _launcher, _rounds, _settings
from ._build import BuildError
from ._link import Meeting
from ._native import load_tap
from ._seat import Seat, current_seat
from ._signals import SuppressOurs, reraise_if_from_handler

_lobbies_entered = itertools.count()


def _namespace(kind: str) -> int:
    try:
        return os.stat(f"/proc/self/ns/{kind}").st_ino
    except OSError:
        return 0


def _short_name(*parts: object) -> str:
    # A monitor can watch only the processes whose ids it shares, even where containers share /dev/shm.
    return hashlib.sha256(ascii((*parts, _namespace("pid"))).encode()).hexdigest()[:16]


def leave() -> None:
    if seat := current_seat():
        seat.leave()


def _sit_down(name: str, world_size: int, rank: int) -> Seat:
    tap = load_tap()
    leave()
    tap.sweep()
    _endings.watch_exits()
    return Seat(tap, name, world_size, rank)


def enter_lobby(init_method: str | None, world_size: int, rank: int) -> Seat | None:
    """Say nothing if that fails: the same cause will come up when the rank joins its world."""
    # Under srun or mpirun, each rank may have a `lockstep run` of its own.
    launch = ["SLURM_JOB_ID", "SLURM_STEP_ID"] if "SLURM_STEP_ID" in os.environ else ["LOCKSTEP_RUN"]
    launch = ["PMIX_NAMESPACE"] if "PMIX_NAMESPACE" in os.environ else launch
    address = [
        os.environ.get(name) for name in ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", *launch)
    ]
    job = (init_method or "env://", address, _namespace("net"), world_size, _settings.attempt())
    try:
        seat = _sit_down("lobby-" + _short_name(job, next(_lobbies_entered)), world_size, rank)
        seat.start_monitor()
    except (BuildError, OSError) as error:
        leave()
        reraise_if_from_handler(error)
        return None
    return seat


def agree_on_name(store: Any, rank: int) -> Meeting:
    """A few round trips to the store, and no waiting for a peer. The store may outlive several worlds."""
    prefix = _rounds.key_prefix(store, rank)
    prefix += f"/{store.add(f'{prefix}/worlds/{rank}', 1)}"
    meeting = Meeting(
        store, prefix, _short_name(store.compare_set(f"{prefix}/name", "", os.urandom(16).hex()))
    )
    meeting.count_this_rank()
    return meeting


def join(meeting: Meeting, store: Any, world_size: int, rank: int, backends: list[str]) -> Seat | None:
    _launcher.tell("seated")
    with SuppressOurs(RuntimeError):  # The store may have gone with a peer.
        if _rounds.is_over(store, meeting.prefix):
            meeting = agree_on_name(store, rank)
    try:
        if not any(map(load_tap().knows_backend, backends)):
            give_up(f"Lockstep does not know how calls pair on the backend {' or '.join(backends)}", store)
            return None
        seat = _sit_down(meeting.board, world_size, rank)
        seat.start_monitor(meeting.plan(world_size, rank))
    except (BuildError, OSError) as error:
        reraise_if_from_handler(error)
        give_up(str(error), store)
        return None
    return seat


def join_alone(world_size: int, rank: int) -> Seat | None:
    """For the fake backend, which has no peers: its calls are recorded, and nothing is judged."""
    try:
        seat = _sit_down(os.urandom(8).hex(), world_size, rank)
    except (BuildError, OSError) as error:
        reraise_if_from_handler(error)
        give_up(str(error), None)
        return None
    seat.tap.stand_down()
    return seat


def give_up(cause: str, store: Any) -> None:
    """Go on unguarded. Only the first rank to do so says it."""
    _launcher.refuse_if_required(cause)
    first = True
    with SuppressOurs(Exception):
        first = store.add("lockstep/warnings", 1) == 1
    if seat := current_seat():
        # Its peers must not take this rank for one that has left.
        seat.tap.stand_down()
        seat.leave()
    if first:
        _launcher.warn_unguarded(cause)
