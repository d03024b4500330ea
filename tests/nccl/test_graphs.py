"""CUDA graphs, and other calls that reach the tap and are not sent."""

import textwrap

GRAPHS = """
total, other = ones(), ones(2)
dist.all_reduce(other)
first = capture(lambda: dist.all_reduce(total), lambda: dist.all_reduce(total, async_op=True).wait())
second = capture(lambda: dist.all_reduce(other))
"""


def run(nccl, body, *options, **variables):
    script = nccl.script(GRAPHS + textwrap.dedent(body))
    return script, nccl.run(script, *options, **variables)


def test_calls_are_counted_at_each_replay_and_not_at_the_capture(nccl):
    body = """
        import torch_lockstep

        unused = capture(lambda: dist.all_reduce(total)) if rank == 0 else None
        before = torch_lockstep.recorded_calls()
        for _ in range(3):
            first.replay()
        second.replay() if rank == 0 else dist.all_reduce(other)
        say(total.item(), before, torch_lockstep.recorded_calls())
        time.sleep(4 + CONNECT_S)
        del first, second, unused
        dist.destroy_process_group()
    """
    _, result = run(nccl, body, "--stall-warning", "2")
    result.assert_healthy()
    assert result.stdout.count("64.0 2 9") == 2
    assert "stalled" not in result.stderr


def test_ranks_that_replay_different_graphs_are_stopped_before_the_launch(nccl):
    body = """
        first.replay()
        if rank == 0:
            second.replay()  # <- here
        else:
            first.replay()
        say("got", total.item())
    """
    script, result = run(nccl, body)
    result.assert_finding("mismatch", marked_in=script)
    captured = 1 + script.read_text().partition("second = capture")[0].count("\n")
    actions = [party["action"] for party in result.report["parties"]]
    assert any(action.endswith(f"CUDA graph that captured it at train.py:{captured}") for action in actions)
    assert "DistError" in result.stderr


def test_a_rank_that_replays_once_more_is_found(nccl):
    body = """
        for _ in range(3 + rank):
            first.replay()  # <- here
        say(total.item())
    """
    script, result = run(nccl, body)
    result.assert_finding("missing", marked_in=script)
    assert result.report["sequence"] == 9


def test_a_group_is_still_checked_after_a_capture(nccl):
    body = """
        first.replay()
        dist.all_reduce(ones(1 + rank))  # <- here
        say(total.item())
    """
    script, result = run(nccl, body)
    result.assert_finding("mismatch", marked_in=script)


def test_a_gpu_that_does_not_reach_a_replay_is_named(nccl):
    body = """
        first.replay()
        if rank == 1:
            torch.cuda._sleep(10**13)
        first.replay()  # <- here
        say(total.item())
    """
    script, result = run(nccl, body, "--stall-limit", "4", "--grace", "2")
    result.assert_finding("stalled", culprits=[1], marked_in=script)


def test_another_threads_calls_during_a_capture_are_counted(nccl):
    script = nccl.script("""
        import threading

        on_cpu, total, graph = dist.new_group(backend="gloo"), ones(), torch.cuda.CUDAGraph()
        talk = threading.Thread(target=dist.barrier, args=[on_cpu])
        with torch.cuda.graph(graph):
            dist.all_reduce(total)
            if rank == 0:
                talk.start()
                talk.join()
        if rank == 1:
            dist.barrier(on_cpu)
        graph.replay()
        dist.all_reduce(torch.ones(1 + rank), group=on_cpu)  # <- here
    """)
    result = nccl.run(script)
    result.assert_finding("mismatch", marked_in=script)
    assert result.report["sequence"] == 2


def test_a_capture_that_bypasses_torch_is_warned_of(nccl):
    script = nccl.script("""
        import ctypes

        cuda = ctypes.CDLL(None if "LD_PRELOAD" in os.environ else "libcudart.so." + torch.version.cuda[:2])
        total, stream = ones(), torch.cuda.Stream()
        handle = ctypes.c_void_p(stream.cuda_stream)
        with torch.cuda.stream(stream):
            assert cuda.cudaStreamBeginCapture(handle, 2) == 0
            dist.all_reduce(total)
            assert cuda.cudaStreamEndCapture(handle, ctypes.byref(ctypes.c_void_p())) == 0
        connect()
        time.sleep(1)
        os._exit(0)
    """)
    result = nccl.run(script)
    assert (result.status, len(result.warnings)) == (0, 1)
    assert "whose replays Lockstep cannot see" in result.warnings[0]


def test_timing_a_collective_neither_counts_it_nor_ends_the_checks(nccl):
    script = nccl.script(
        """
        if rank == 0:
            with dist._time_estimator(device=device):
                dist.all_reduce(ones())
        connect()
        dist.all_reduce(ones(1 + rank))  # <- here
        torch.cuda.synchronize()
        """,
        "device_id=device",
    )
    result = nccl.run(script)
    result.assert_finding("mismatch", marked_in=script)
    assert result.report["sequence"] == 3


def test_an_empty_collective_on_one_rank_is_no_fault(nccl):
    script = nccl.script("""
        if rank == 0:
            dist.all_reduce(ones(0))
        connect()
        dist.destroy_process_group()
    """)
    nccl.run(script).assert_healthy()


def test_an_empty_tensor_in_place_of_a_full_one_is_pointed_at(nccl):
    script = nccl.script("""
        dist.all_reduce(ones(4 * rank))  # <- here
        dist.broadcast(ones(), 0)
        torch.cuda.synchronize()
    """)
    result = nccl.run(script)
    result.assert_finding("mismatch", marked_in=script)
    assert "rank 0 passed an empty tensor at train.py:" in " ".join(result.report["notes"])
