"""The backend must number the calls of a rank's threads as the guard did, or the guard checks other pairs."""

import pytest

from harness import TORCH, forkrun, guarded

pytestmark = pytest.mark.usefixtures("warm")


@pytest.mark.skipif(TORCH < (2, 8), reason="needs reduce_scatter_tensor on Gloo")
def test_a_call_that_was_checked_second_does_not_reach_the_backend_first(lab):
    script = lab.script("""
        import threading
        import torch_lockstep

        # Gloo copies this input before it gives the call its number.
        whole, share, word = torch.ones(2**24), torch.empty(2**23), torch.tensor([rank + 7])
        thread = threading.Thread(target=dist.reduce_scatter_tensor, args=(share, whole))
        before = torch_lockstep.recorded_calls()
        thread.start()
        while torch_lockstep.recorded_calls() == before:
            time.sleep(0.001)
        if rank == 1:
            thread.join()
        dist.broadcast(word, src=0)
        thread.join()
        assert word == 7 and share.eq(2).all()
        dist.destroy_process_group()
    """)
    lab.run(guarded(forkrun(script), "--stall-limit=20")).assert_healthy()


def test_a_thread_that_blocks_in_the_backend_does_not_stop_the_call_that_would_free_it(lab):
    script = lab.script("""
        import threading
        import torch_lockstep

        total = torch.ones(1)
        if rank == 0:
            thread = threading.Thread(target=dist.monitored_barrier)
            before = torch_lockstep.recorded_calls()
            thread.start()
            while torch_lockstep.recorded_calls() == before:
                time.sleep(0.001)
            work = dist.all_reduce(total, async_op=True)
            Path("started").touch()
            work.wait()
            thread.join()
        else:
            wait_for_file("started")
            dist.monitored_barrier()
            dist.all_reduce(total)
        assert total == 2
        dist.destroy_process_group()
    """)
    lab.run(guarded(forkrun(script))).assert_healthy()
