"""What `lockstep explain` concludes from a log: one row for each rule, and each trap."""

import json
import random
import re

import pytest

from harness.explained import Row, explain, words_of
from harness.logs import (
    BANNER,
    CLOSED,
    GLOO_TIMEOUT,
    TORCH,
    c10,
    dump_signal,
    fingerprints,
    first_failure,
    in_call,
    prefixed,
    status,
    steps,
    timeout,
    torchrun_ends,
    traceback,
    untagged_timeout,
    work,
)


def slurm_cancels(reason):
    return f"slurmstepd: error: *** JOB 41 ON node1 CANCELLED AT 2025-12-06T09:00:00 {reason}***\n"


DDP_CHECK = [(f"{TORCH}/distributed/utils.py", "_verify_param_shape_across_processes")]
PADDING = [("/env/lib/python3.11/site-packages/accelerate/utils/operations.py", "_pad_across_processes")]
OVERFLOW = "RuntimeError: value cannot be converted to type int without overflow"
CUDA_OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
IB_ERROR = (
    "node1:700:710 [0] net_ib.cc:1295 NCCL WARN NET/IB : Got completion from peer "
    "192.0.2.9<4> with error 12\n"
)
HANDLING = (
    "[rank1]: \n[rank1]: During handling of the above exception, another exception occurred:\n[rank1]: \n"
)
STORE_BARRIER = (
    "Waiting in store based barrier to initialize process group for rank: 1, key: k (world_size=4, "
)

ROWS = {
    # As SLURM 22.05 and Open MPI 4.1 end a job; tests/launchers/test_closing_words.py gets these anew.
    "srun cancels a step for a task's failure": Row(
        "srun: error: node2: task 1: Exited with exit code 3\n"
        + slurm_cancels("")
        + "srun: error: node1: task 0: Terminated\n",
        "rank_failed",
        [],
        says="status 3",
    ),
    "a task that was terminated": Row("srun: error: node2: task 1: Terminated\n", "rank_failed", []),
    "a node that SLURM lost": Row(
        "srun: error: Node failure on node2\n" * 2 + slurm_cancels("DUE TO NODE FAILURE "),
        "infrastructure",
        [],
        says="lost host node2",
    ),
    "a node that mpirun lost": Row(
        "  Remote daemon: [[26582,0],2] on node node2\n", "infrastructure", [], says="lost host node2"
    ),
    "MPI_Abort": Row(
        "MPI_ABORT was invoked on rank 1 in communicator MPI_COMM_WORLD\nwith errorcode 7.\n",
        "rank_failed",
        [1],
        says="status 7",
    ),
    "MPI_Abort after the rank's own error": Row(
        prefixed("[1,mpirank:9,algo-2]<stderr>:", traceback("KeyError: 'x'"))
        + "MPI_ABORT was invoked on rank 9 in communicator MPI COMMUNICATOR 4 DUP FROM 0\n"
        + "with errorcode 1.\n",
        "rank_failed",
        [9],
    ),
    # Calls that cannot pair.
    "the smaller side": Row(timeout(0) + timeout(1, op="BROADCAST") + timeout(2), "mismatch", [1], 7),
    "one against one": Row(timeout(0) + timeout(1, size=9), "mismatch", [], 7),
    "records glued together": Row(timeout(0)[:-1] + timeout(1, size=9)[:-1] + timeout(2), "mismatch", [1], 7),
    "global ranks, not a subgroup's": Row(
        "".join(
            timeout(8 + own, size=size, group_rank=own)
            + status(8 + own, group="ID 2 PG GUID 5", group_rank=own)
            for own, size in enumerate([8, 8, 3])
        ),
        "mismatch",
        [10],
        7,
    ),
    "two groups at one number": Row(
        timeout(0)
        + status(0, group="ID 1 PG GUID 3")
        + timeout(1, size=9)
        + status(1, group="ID 1 PG GUID 4"),
        "stalled",
        [],
        7,
    ),
    "two groups, named only as the watchdog ends": Row(
        "".join(
            c10(
                rank,
                f"[PG {rank + 1} Rank {rank}] Process group watchdog thread terminated "
                f"with exception: {work(7, 'ALLREDUCE', 8 + rank, None)}",
            )
            for rank in range(2)
        ),
        "stalled",
        [],
        7,
    ),
    "two groups with one local name": Row(
        "".join(
            timeout(rank, size=8 + rank // 2, group_rank=rank % 2)
            + status(rank, group="1", group_rank=rank % 2)
            for rank in range(4)
        ),
        "stalled",
        [],
        7,
    ),
    "two groups, and no tags": Row(
        untagged_timeout(0) + untagged_timeout(0, op="BROADCAST"), "stalled", [], 7
    ),
    "a send and a receive": Row(timeout(0, op="SEND") + timeout(1, op="RECV", size=9), "stalled", [], 7),
    "an uneven all_to_all": Row(
        timeout(0, op="ALLTOALL_BASE") + timeout(1, op="ALLTOALL_BASE", size=9), "stalled", [], 7
    ),
    "fingerprints": Row(
        fingerprints(0, "ALLREDUCE", 2, "BROADCAST") + fingerprints(1, "ALLREDUCE", 2, "BROADCAST"),
        "mismatch",
        [2],
        12,
    ),
    "Accelerate's shapes": Row(
        traceback(
            "accelerate.utils.operations.DistributedOperationException: Cannot apply "
            "desired operation due to shape "
            "mismatches.\n\nOperation: `accelerate.utils.operations.gather`\nInput shapes:\n"
            "  - Process 0: [4, 2]\n  - Process 1: [3, 2]\n  - Process 2: [4, 2]",
            rank=0,
        ),
        "mismatch",
        [1],
        says="pad_across_processes",
    ),
    "the rank that Gloo aborts is not blamed": Row(
        "  what():  [enforce fail at gloo/transport/tcp/pair.cc:446] op.preamble.length "
        "<= op.nbytes. 24 vs 12\n" + traceback(CLOSED, rank=0) + torchrun_ends({1: -6, 0: 1}),
        "mismatch",
        [],
    ),
    # Garbage.
    "an overflow in DDP's check": Row(
        traceback(OVERFLOW, 1, inside=DDP_CHECK) + traceback(CLOSED, 0),
        "suspected_desync",
        [],
        says="another call's",
    ),
    "an overflow elsewhere": Row(traceback(OVERFLOW), "error", []),
    "no parameters": Row(
        traceback(
            "RuntimeError: DDP expects same model across all ranks, but Rank 1 has 9 "
            "params, while rank 0 has "
            "inconsistent 0 params."
        ),
        "suspected_desync",
        [],
        says="another call's",
    ),
    "other parameters": Row(
        traceback(
            "RuntimeError: DDP expects same model across all ranks, but Rank 1 has 9 "
            "params, while rank 0 has "
            "inconsistent 7 params."
        ),
        "mismatch",
        [],
    ),
    "an exabyte": Row(
        traceback("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate more than 1EB memory.", 1),
        "suspected_desync",
        [],
        says="no real lack of memory",
    ),
    "a size that is two floats": Row(
        traceback(f"RuntimeError: Storage size calculation overflowed with sizes=[{0x3FC00001_4020FFFF}]", 1),
        "suspected_desync",
        [],
        says="two ordinary 32-bit floats (2.52, 1.5)",
    ),
    "garbage after a timeout": Row(
        timeout(0, 1) + traceback(OVERFLOW, 0, inside=DDP_CHECK), "stalled", [], 1, says="That is an effect"
    ),
    # Ranks that never came.
    "a laggard's dump signal": Row(
        timeout(0) + status(0) + timeout(1) + status(1) + dump_signal(2, 0, 6, 6), "missing", [2], 7
    ),
    "a dump signal's counters are the default group's": Row(
        timeout(0) + status(0, group="ID 1 PG GUID 3") + dump_signal(2, 0, 6, 6), "stalled", [], 7
    ),
    "a laggard that is itself waiting": Row(
        timeout(0) + status(0) + timeout(1) + status(1) + dump_signal(2, 0, 6, 5), "suspected_desync", [], 6
    ),
    "alone in a barrier": Row(
        "torchrun --nproc-per-node 4 train.py\n" + timeout(0, size=1) + torchrun_ends({0: -6}),
        "missing",
        [0],
        7,
        says="may be a barrier",
    ),
    "alone in a training step": Row(
        "torchrun --nproc-per-node 4 train.py\n" + timeout(0, size=5000) + torchrun_ends({0: -6}),
        "missing",
        [],
        7,
    ),
    "alone, in a log that may be cut": Row(timeout(1, size=1) + torchrun_ends({1: -6}), "stalled", [], 7),
    "a monitored barrier": Row(
        "[E ProcessGroupGloo.cpp:138] [Rank 0]: Ranks 2, 3 failed to pass monitoredBarrier in 9000 ms\n",
        "missing",
        [2, 3],
    ),
    "no communicator from rank 0": Row(
        traceback(
            "torch.distributed.DistBackendError: [3] is setting up NCCL communicator and "
            "retrieving ncclUniqueId from "
            "[0] via c10d key-value store by key '0', but store->get('0') got error: Socket Timeout",
            3,
        ),
        "missing",
        [0],
    ),
    "a desync report": Row(
        timeout(1, 40) + "\t - [1] Timeout at collective: ALLREDUCE, #40\n"
        "\t     [2] finished collective #30, but didn't join collective #31 (count from 1)\n"
        "\t   #40 started ranks:\n\t     [0, 1] started ALLREDUCE\n",
        "missing",
        [2],
        31,
    ),
    "a silent rank is a lead and no culprit": Row(
        timeout(0) + timeout(2), "stalled", [], 7, says="no call by rank 1"
    ),
    "all came": Row(
        timeout(0, op="ALLGATHER", gathered=16) + timeout(1, op="ALLGATHER", gathered=16),
        "stalled",
        [],
        7,
        says="nccl-tests",
    ),
    "timeouts on different lines": Row(
        traceback(GLOO_TIMEOUT, 0, 20, in_call("barrier"))
        + traceback(GLOO_TIMEOUT, 1, 31, in_call("all_reduce")),
        "suspected_desync",
        [],
    ),
    # Cause and echo.
    "an error, then timeouts": Row(
        traceback("KeyError: 'label'", 1) + timeout(0) + timeout(2) + torchrun_ends({2: -6}, stopped=[0, 1]),
        "rank_failed",
        [1],
        7,
        says='"Root Cause", rank 2',
    ),
    "a timeout, then errors": Row(timeout(0) + traceback("ValueError: nan", 1), "stalled", [], 7),
    "an echo printed first": Row(
        traceback(CLOSED, 0) + traceback("KeyError: 'label'", 1), "rank_failed", [1]
    ),
    "an error hidden by clean-up": Row(
        traceback(GLOO_TIMEOUT, 0) + traceback("KeyError: 'label'", 1) + HANDLING + traceback(CLOSED, 1),
        "rank_failed",
        [1],
        says="KeyError",
    ),
    "clean-up's call, known from its status line": Row(
        timeout(0)
        + status(0)
        + timeout(2, size=3)
        + status(2)
        + status(1)
        + traceback("KeyError: 'label'", 1)
        + HANDLING
        + traceback(CLOSED, 1),
        "rank_failed",
        [1],
        7,
    ),
    "unlabelled errors that differ": Row(
        traceback(CLOSED, line=9) + traceback("KeyError: 'label'") + torchrun_ends({0: 1, 1: 1}),
        "rank_failed",
        [],
    ),
    "one unlabelled error": Row(
        traceback("KeyError: 'x'") + torchrun_ends({1: 1}, stopped=[0]), "rank_failed", [1]
    ),
    "only the survivors": Row(
        traceback(CLOSED, 0) + torchrun_ends({0: 1}), "rank_failed", [], says="survivors"
    ),
    "a kill behind the Root Cause": Row(
        traceback(CLOSED, 0) + torchrun_ends({0: 1, 2: -9}), "rank_failed", [2]
    ),
    "a kill by the launcher": Row(
        traceback(GLOO_TIMEOUT, 0) + torchrun_ends({0: 1, 1: -9}, stopped=[1]), "stalled", []
    ),
    "only an abort": Row(torchrun_ends({1: -6}), "rank_failed", []),
    "a second host's local rank": Row(torchrun_ends({2: -11}, first_rank=8), "rank_failed", [10]),
    "a local rank of an unknown host": Row(
        traceback(CLOSED, 12) + first_failure(2, -9, 602), "rank_failed", [], says="an unnamed rank"
    ),
    "a failure with no closing table": Row(
        traceback("KeyError: 1", 1) + first_failure(1, 1, 601) + steps(9),
        "rank_failed",
        [1],
        says="restarted and went on",
    ),
    "mp.spawn's repeat": Row(
        traceback("torch.multiprocessing.spawn.ProcessRaisedException: ")
        + "\n-- Process 2 terminated with the following error:\n"
        + traceback("KeyError: 'x'", top="_wrap"),
        "rank_failed",
        [2],
    ),
    "mpirun's last words": Row(
        "mpirun noticed that process rank 3 with PID 0 on node node1 exited on signal 11 "
        "(Segmentation fault).\n",
        "rank_failed",
        [3],
    ),
    "DeepSpeed's last command": Row(
        "[ERROR] [launch.py:321:sigkill_handler] ['python', 'a.py', '--local_rank=3'] "
        "exits with return code = -9\n",
        "rank_failed",
        [],
        says="SIGKILL",
    ),
    # No desync.
    "every rank out of memory": Row(
        traceback(CUDA_OOM, 0) + traceback(CUDA_OOM, 1), "error", [], says="batch size"
    ),
    "a kernel's error": Row(
        c10(
            1,
            "watchdog thread terminated with exception: CUDA error: an illegal memory access was encountered",
        ),
        "rank_failed",
        [1],
        says="CUDA_LAUNCH_BLOCKING",
    ),
    "Ray's driver only tells of a death": Row(
        traceback("ray.exceptions.ActorDiedError: The actor died"), "rank_failed", []
    ),
    "one rank out of memory": Row(traceback(CUDA_OOM, 1) + timeout(0) + timeout(2), "rank_failed", [1], 7),
    "SLURM's OOM kill": Row(
        timeout(0) + "slurmstepd: error: Detected 1 oom_kill event in StepId=41.0.\n",
        "rank_failed",
        [],
        7,
        says="RAM",
    ),
    "a link fails first": Row(IB_ERROR + timeout(0) + timeout(1, 8), "infrastructure", []),
    "a link fails after a timeout": Row(timeout(0) + IB_ERROR, "stalled", [], 7),
    "a link fails as a rank dies": Row(IB_ERROR + torchrun_ends({2: -9}), "rank_failed", [2]),
    "a GPU fails": Row(
        c10(5, "watchdog thread terminated with exception: CUDA error: uncorrectable ECC error encountered")
        + "  what():  CUDA error: uncorrectable ECC error encountered\n",
        "infrastructure",
        [5],
        says="rank 5 reported",
    ),
    "the time limit": Row(
        slurm_cancels("DUE TO TIME LIMIT ") + traceback(CLOSED, 0), "infrastructure", [], says="time"
    ),
    "pre-emption": Row(slurm_cancels("DUE TO PREEMPTION "), "infrastructure", [], says="pre-empted"),
    "a cancellation after a failure": Row(
        traceback("KeyError: 1", 1) + traceback(CLOSED, 0) + slurm_cancels(""), "rank_failed", [1]
    ),
    "a port in use": Row(traceback("RuntimeError: errno: 98 - Address already in use"), "setup", []),
    "NCCL's reason on a later line": Row(
        traceback(
            "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.hpp:275, invalid usage\n"
            "ncclInvalidUsage: This usually reflects invalid usage of NCCL library.\nLast error:\n"
            "Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 4000",
            1,
        ),
        "setup",
        [],
        says="set_device",
    ),
    "a start that never ends": Row(STORE_BARRIER + "worker_count=2)\n", "setup", []),
    "a traceback that is cut off": Row(
        "\n".join(traceback("KeyError").splitlines()[:-1]),
        "error",
        [],
        says="the log ends before its message",
    ),
    "only a restart": Row(
        "[default] Worker group FAILED. 3/3 attempts left; will restart worker group", "rank_failed", []
    ),
    "MPICH's last words": Row(
        "=   EXIT CODE: 9\nYOUR APPLICATION TERMINATED WITH THE EXIT STRING: Killed (signal 9)\n",
        "rank_failed",
        [],
        says="SIGKILL",
    ),
    # No failure.
    "a store that closes first": Row(
        "[rank1]:[W1206 09:30:00.1 TCPStore.cpp:125] recvValue failed. Did the remote "
        "server shutdown or crash?\n",
        "healthy",
        [],
        says="lost the job's store",
    ),
    "a slow start": Row(STORE_BARRIER + "worker_count=2)\n" + steps(30), "healthy", []),
    "an error that was survived": Row(traceback("OSError: upload", top="upload") + steps(30), "healthy", []),
    "an error at exit": Row(
        "Exception ignored in: <function __del__>\n" + traceback("AttributeError: x", top="__del__"),
        "healthy",
        [],
    ),
    "a warning about a port": Row(
        "[W socket.cpp:464] [c10d] failed to bind to [::]:29500 (errno: 98 - Address already in use).\n",
        "healthy",
        [],
    ),
}


@pytest.mark.parametrize("name", ROWS)
def test_a_log_gets_its_verdict(name):
    ROWS[name].check()


def test_generation_of_unequal_length_is_told_from_sizes_alone():
    def gather(rank, size):
        return timeout(rank, 4100, "_ALLGATHER_BASE", size, 4 * size) + status(rank, 4100)

    size = 0x3F80_BF00_4020_3E80  # Four values in bfloat16.
    error = traceback(
        f"RuntimeError: Storage size calculation overflowed with sizes=[1, {size}]", 2, 33, PADDING
    )
    report = explain(
        log=gather(0, 5_000_000) + gather(1, 5_000_000) + gather(2, 2) + gather(3, 5_000_000) + error
    )
    assert report["summary"] == (
        "at call 4100, rank 2 called all_gather of 2 elements, in "
        "pad_across_processes(), while ranks 0, 1 and 3 "
        "called all_gather of 5,000,000 elements, which looks like sharded weights"
    )
    assert "four ordinary 16-bit floats (as bfloat16: 0.25, 2.5, -0.5, 1)" in words_of(report)
    assert "generation of unequal length" in report["advice"][0] and "synced_gpus=True" in report["advice"][0]
    assert [(place["line"], place["ranks"]) for place in report["locations"]] == [(33, [2])]


def test_a_line_that_is_cut_anywhere_makes_no_mismatch():
    first, second = (timeout(rank, 70, "REDUCE_SCATTER", 2400, 1200) for rank in range(2))
    for end in range(second.index("SeqNum"), second.index("Timeout(ms)")):
        assert explain(log=first + second[:end])["verdict"] == "stalled", second[:end]


def test_the_watchdogs_own_stack_gives_the_line():
    stack = c10(1, "Stack trace of the failed collective: ")
    stack += (
        f"#0 broadcast from {TORCH}/distributed/distributed_c10d.py:9\n#1 save from /srv/job/train.py:44\n"
    )
    report = explain(log=timeout(0) + timeout(1, op="BROADCAST") + stack + timeout(2))
    assert report["locations"] == [
        {"file": "/srv/job/train.py", "line": 44, "function": "save", "ranks": [1]}
    ]


def test_interleaved_tracebacks_give_one_stack():
    lines = traceback(OVERFLOW, inside=DDP_CHECK).splitlines(keepends=True)
    report = explain(log="".join(line * 3 for line in lines))
    assert "3 unnamed ranks" in report["summary"] and [place["line"] for place in report["locations"]] == [20]


@pytest.mark.parametrize("restart", ["", BANNER], ids=["elastic", "requeued"])
def test_attempts_are_taken_one_by_one(restart):
    first = (
        traceback("KeyError: 'x'", 1)
        + traceback(CLOSED, 0)
        + first_failure(1, 1, 301, launcher=400 if restart else 500)
    )
    report = explain(
        log=first + restart + timeout(0) + timeout(1) + timeout(2, size=9) + torchrun_ends({0: -6})
    )
    attempts = [(one["verdict"], one["culprits"]) for one in (*report["earlier_attempts"], report)]
    assert attempts == [("rank_failed", [1]), ("mismatch", [2])]


def test_a_failure_that_the_job_recovered_from_is_said_to_be_so():
    report = explain(log=torchrun_ends({1: -9}) + BANNER + steps(20))
    assert report["culprits"] == [1] and "shows no failure since" in words_of(report)


def test_two_hosts_logs_one_after_the_other_are_one_attempt():
    first = BANNER + traceback(CLOSED, 0) + torchrun_ends({0: 1}, stopped=[1])
    second = BANNER + torchrun_ends({1: -9}, stopped=[0], first_rank=2, host="node2").replace(
        " 500 ", " 700 "
    )
    report = explain(log=first + second)
    assert report["culprits"] == [3] and "earlier_attempts" not in report


def test_srun_labels_hosts_and_tee_labels_local_ranks():
    log = prefixed("0: [default1]:", traceback(CLOSED)) + prefixed(
        "1: [default1]:", traceback("KeyError: 'x'")
    )
    assert explain(log=log)["culprits"] == []
    assert explain(log=log + prefixed("1: ", torchrun_ends({1: 1}, first_rank=4)))["culprits"] == [5]


def test_torchruns_log_folder_is_read_by_attempt_and_rank(tmp_path):
    files = {"0/0": CLOSED, "0/2": "KeyError: 'x'", "1/0": CLOSED, "1/1": "IndexError: 3"}
    for name, error in files.items():
        path = tmp_path / f"run_k3/attempt_{name}/stderr.log"
        path.parent.mkdir(parents=True)
        path.write_text(traceback(error))
    report = explain(tmp_path)
    assert [one["culprits"] for one in (*report["earlier_attempts"], report)] == [[2], [1]]
    assert report["evidence"][0]["file"].endswith("attempt_1/1/stderr.log")


def test_a_source_file_is_used_only_while_it_reads_as_the_traceback_does(tmp_path):
    script = tmp_path / "train.py"
    log = "".join(
        traceback(GLOO_TIMEOUT, rank, line, in_call(call)).replace("/srv/job/train.py", str(script))
        for rank, line, call in [(0, 2, "barrier"), (1, 3, "all_reduce")]
    )
    script.write_text("if rank == 0:\n    step(batch)\nstep(batch)\n")
    assert explain(log=log)["culprits"] == [0]
    script.write_text("if rank == 0:\n    other(batch)\nstep(batch)\n")
    assert explain(log=log)["culprits"] == []


def test_any_mix_of_these_logs_gets_a_sound_report():
    chance = random.Random(1)
    logs = [row.log.splitlines(keepends=True) for row in ROWS.values()]
    for _ in range(300):
        lines = [line for log in chance.sample(logs, 3) for line in log if chance.random() < 0.9]
        log = re.sub(
            r"(?<=ank)\d", lambda _: str(chance.randrange(4)), "".join(lines), count=chance.randrange(1, 4)
        )
        report = explain(log=log + "\nthe end\n")
        assert all(0 <= rank < 1000 for rank in report["culprits"]), log
        assert report["verdict"] == "healthy" or (report["advice"] and report["evidence"]), log
        assert "1073741" not in json.dumps(report) and "no rank " not in report["summary"], log
