"""Seeded Python jobs that are correct by construction, and full of what only looks like a fault."""

import random
import textwrap

# Longer than the guard waits before it believes in a cycle, or in a rank's end.
SLOW_S = 3.2

START = """\
import atexit, concurrent.futures, logging, multiprocessing, multiprocessing.pool
import os, pickle, signal, sys, threading, time
import torch
import torch.distributed as dist

rank, size, backend = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), {backend!r}
device = torch.device("cuda", rank) if backend == "nccl" else torch.device("cpu")
if backend == "nccl":
    torch.cuda.set_device(device)
dist.init_process_group(backend)
on_cpu = dist.new_group(backend="gloo")
fork = multiprocessing.get_context("fork")
results = os.open(f"results{{rank}}", os.O_WRONLY | os.O_CREAT)


def reduce(number, group=None, where=device, tensor=torch.tensor, call=dist.all_reduce, rank=rank):
    total = tensor([float(number + rank)]).to(where)
    call(total, group=group)
    return total.item()


def note(value, write=os.write, results=results):
    write(results, f"{{value}}\\n".encode())


def finish(pause=0, sleep=time.sleep, note=note, reduce=reduce, destroy=dist.destroy_process_group):
    sleep(pause)
    note(reduce(99))
    destroy()
    os.write(1, b"finished\\n")


note(reduce(0))
"""

# In each, {who} is one of the ranks, {pause} is how long it takes, and {n} is the number of the piece.
LATE_HELPER = """
done{n} = threading.Event()
def score{n}(*_):
    note(reduce({n}, on_cpu, "cpu"))
    done{n}.set()
def slow_score{n}():
    time.sleep({pause})
    score{n}()
if rank == {who}:
    HELPER
else:
    score{n}()
total = reduce({n})
done{n}.wait()
note(total)
"""
HELPERS = [
    "threading.Thread(target=slow_score{n}, daemon=True).start()",
    "threading.Thread(target=slow_score{n}).start()",
    "timer = threading.Timer({pause}, score{n}); timer.daemon = True; timer.start()",
    "pool{n} = multiprocessing.pool.ThreadPool(1); pool{n}.apply_async(slow_score{n})",
    "pool{n} = concurrent.futures.ThreadPoolExecutor(1); pool{n}.submit(slow_score{n})",
    "pool{n} = concurrent.futures.ThreadPoolExecutor(1); "
    "pool{n}.submit(time.sleep, {pause} + 0.1).add_done_callback(score{n})",
]
PIECES = [
    *(LATE_HELPER.replace("HELPER", helper) for helper in HELPERS),
    """
    if rank == {who}:
        try:
            raise ConnectionError("the dashboard is down")
        except ConnectionError:
            sys.excepthook(*sys.exc_info())
        time.sleep({pause})
    note(reduce({n}))
    """,
    """
    if rank == {who}:
        try:
            try:
                int("a bad line")
            except ValueError:
                sys.exit(2)
        except SystemExit:
            time.sleep({pause})
    note(reduce({n}))
    """,
    """
    try:
        if rank == {who}:
            raise OSError("a shard is missing")
    except OSError:
        time.sleep({pause})
        note(reduce({n}))
    else:
        note(reduce({n}))
    """,
    """
    if rank == {who}:
        time.sleep({pause})
        try:
            dist.all_to_all_single(*(torch.zeros(size, 4).to(device)[:, ::2] for _ in range(2)))
        except (RuntimeError, ValueError):
            note("refused")
    note(reduce({n}))
    """,
    """
    total = torch.ones(1).to(device)
    time.sleep({pause} * (rank == {who}))
    own_backend = dist.group.WORLD._get_backend(device)
    own_backend.allreduce([total]).wait() if rank == {who} else dist.all_reduce(total)
    note(total.item())
    """,
    """
    if rank == {who}:
        child = os.fork()
        if child == 0:
            time.sleep({pause})
            os._exit({n})
        note(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    note(reduce({n}))
    """,
    """
    if rank == {who}:
        child = fork.Process(target=pickle.loads(pickle.dumps([sys.exit, os._exit][{n} % 2])), args=[{n}])
        child.start()
        child.join()
        note(child.exitcode)
    note(reduce({n}))
    """,
    """
    def on_signal(*_):
        time.sleep({pause})
        note("signal")
    signal.signal([signal.SIGUSR1, signal.SIGTERM][{n} % 2], on_signal)
    if rank == {who}:
        signal.raise_signal([signal.SIGUSR1, signal.SIGTERM][{n} % 2])
    note(reduce({n}))
    """,
    """
    if rank == {who}:
        time.sleep({pause})
        torch.save({n}, "checkpoint{n}")
    dist.barrier()
    note(torch.load("checkpoint{n}"))
    """,
    """
    members = sorted({{{who}, ({who} + 1) % size}})
    time.sleep({pause} * (rank == {who}))
    group = dist.new_group(members)
    if rank in members:
        note(reduce({n}, group))
        dist.destroy_process_group(group)
    """,
    """
    parts = [torch.ones(1 + part).to(device) for part in range(3)]
    time.sleep({pause} * (rank == {who}))
    futures = [dist.all_reduce(part, async_op=True).get_future() for part in parts]
    note([future.wait()[0].tolist() for future in reversed(futures)])
    """,
]
ENDINGS = [
    "finish({late})",
    "finish({late})\nsys.exit(0)",
    "finish({late})\nos._exit(0)",
    "atexit.register(finish, {late})",
    "handler = logging.Handler()\nhandler.close = lambda: finish({late})",
    "threading.Thread(target=finish, args=[{late}]).start()",
    "try:\n    sys.exit(0)\nfinally:\n    finish({late})",
    "finish()\ntime.sleep({late})\nnote('saved')",
]


def generate(seed, backend):
    """Return a job's source and its size. Each rank prints "finished", and writes `results<rank>`."""
    draw = random.Random(seed)
    ranks, count = draw.choice([2, 2, 3]), draw.randint(2, 5)
    slow = draw.randrange(count + 1)
    pauses = [SLOW_S if place == slow else draw.choice([0, 0.05, 0.2]) for place in range(count + 1)]
    text = START.format(backend=backend)
    for n, pause in enumerate(pauses[:-1], 1):
        text += textwrap.dedent(draw.choice(PIECES)).format(n=n, who=draw.randrange(ranks), pause=pause)
    late = f"{pauses[-1]} * (rank == {draw.randrange(ranks)})"
    return f"{text}\n{draw.choice(ENDINGS).format(late=late)}\n", ranks
