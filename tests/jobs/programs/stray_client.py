"""A client of a monitor's store that lacks the job's secret.

usage: stray_client.py ADDRESS PORT record FILE    saves every value it sees, until the store closes
       stray_client.py ADDRESS PORT MISCHIEF [FILE]  does that for some seconds, and prints how often
"""

import contextlib
import os
import pickle
import random
import socket
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

SECONDS = 12  # Longer than it takes a monitor to call a host silent.

address, port, mischief, *file = sys.argv[1:]
store = dist.TCPStore(address, int(port), timeout=timedelta(seconds=2))


def contents():
    # Unlike get(), this does not wait for a key that has gone.
    return {key: store.compare_set(key, "?", "?") for key in store.list_keys()}


def record():
    seen = set()
    print("ready", flush=True)
    with contextlib.suppress(RuntimeError):
        while True:
            seen.update(contents().items())
            time.sleep(0.005)
    Path(file[0]).write_bytes(pickle.dumps(seen))


def garbage(key):
    store.set(key, os.urandom(random.choice([1, 64, 65, 4096, 1 << 20])))


def forge(key):
    """A true record with one bit changed, or under another's key."""
    value = bytearray(random.choice([first[key], *first.values()]) or b"?")
    value[random.randrange(len(value))] ^= random.choice([0, 1 << random.randrange(8)])
    store.set(key, bytes(value))


def replay(key):
    store.set(key, first[key])


def replay_other_job(_):
    store.set(*random.choice(recorded))


def delete(key):
    store.delete_key(key)


def babble(_):
    """Not even in the store's protocol, as from a port scanner."""
    with contextlib.suppress(OSError), socket.create_connection((address, int(port)), 1) as connection:
        connection.sendall(random.choice([b"", b"GET / HTTP/1.0\r\n\r\n", os.urandom(200)]))


def flood():
    """Up to 2 GB. Prints how many values the store took."""
    taken = 0
    with contextlib.suppress(RuntimeError):
        while taken < 500:
            store.compare_set(f"junk/{taken}", "", b"x" * 4_000_000)
            taken += 1
    print(taken)


if mischief == "record":
    record()
elif mischief == "flood":
    flood()
else:
    first, count, deadline = contents(), 0, time.monotonic() + SECONDS
    recorded = list(pickle.loads(Path(file[0]).read_bytes())) if file else []
    while time.monotonic() < deadline:
        globals()[mischief](random.choice(list(first)))
        count += 1
        time.sleep(0.005)
    print(count)
