"""Bodies for Lab.script() that many tests need. They can be added together."""

HEALTHY = """
for step in range(5):
    total = torch.ones(4)
    dist.all_reduce(total)
    assert total[0] == dist.get_world_size()
dist.destroy_process_group()
say("finished")
"""

# Unguarded, this ends well with a wrong sum. So a test that loses its guard fails at once, without a hang.
MISMATCH = """
counts = torch.ones(4, dtype=torch.int32 if rank == 1 else torch.float32)
dist.all_reduce(counts)  # <- here
dist.barrier()
say("finished")
"""

# Says "ready" on each rank, and goes on after lab.touch("go").
PAUSE = """
dist.barrier()
say("ready")
wait_for_file("go")
"""
