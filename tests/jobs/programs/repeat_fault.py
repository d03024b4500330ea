"""Makes one silent fault many times, each in a new job of two forked ranks, and counts what got through.

usage: repeat_fault.py dtype|reduce_op REPEATS
"""

import json
import mmap
import os
import random
import sys
import tempfile
import time

import torch
import torch.distributed as dist

ELEMENTS = 4
DELAYS_S = [0, 1e-5, 1e-4, 1e-3, 1e-2]  # The short ones make the two calls race.


def make_call(rank, fault, store_path, memory, returned, delay):
    dist.init_process_group("gloo", store=dist.FileStore(store_path, 2), rank=rank, world_size=2)
    odd = rank == 1
    tensor = memory.view(torch.int32) if odd and fault == "dtype" else memory
    op = dist.ReduceOp.MAX if odd and fault == "reduce_op" else dist.ReduceOp.SUM
    dist.barrier()
    start = time.perf_counter() + delay
    while time.perf_counter() < start:
        pass
    try:
        dist.all_reduce(tensor, op=op)
        returned.fill_(1)
    except RuntimeError:
        time.sleep(0.02)  # A payload that was sent after all gets time to arrive.


def data_got_through(fault, store_path):
    # Shared with the ranks, so that it can be read however they end.
    shared = torch.frombuffer(mmap.mmap(-1, 4 * 2 * (ELEMENTS + 1)), dtype=torch.float32).view(2, -1)
    memory, returned = shared[:, :ELEMENTS], shared[:, ELEMENTS]
    memory.uniform_(1, 2)
    before = memory.clone()
    pids = []
    for rank in range(2):
        delay = random.random() * random.choice(DELAYS_S)
        pids.append(os.fork())
        if pids[-1] == 0:
            try:
                make_call(rank, fault, store_path, memory[rank], returned[rank], delay)
            finally:
                os._exit(1)
    for pid in pids:
        os.waitpid(pid, 0)
    return bool(returned.any()) or not torch.equal(memory, before)


def main():
    fault, repeats = sys.argv[1], int(sys.argv[2])
    with tempfile.TemporaryDirectory() as folder:
        leaks = sum(data_got_through(fault, f"{folder}/{repeat}") for repeat in range(repeats))
    print(json.dumps({"repeats": repeats, "leaks": leaks}))


if __name__ == "__main__":
    main()
