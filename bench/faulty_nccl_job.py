"""A job on NCCL whose last rank completes the named fault while the others wait, and notes the time."""

import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist


def capture(tensor: torch.Tensor) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(tensor)
    return graph


def main() -> None:
    fault, rank, size = sys.argv[1], int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if size > torch.cuda.device_count():
        # NCCL refuses two ranks on one GPU, unless it takes them for ranks of different hosts.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device, timeout=timedelta(seconds=60))
    groups = [dist.group.WORLD, dist.new_group(timeout=timedelta(seconds=60))]
    tensors = [torch.ones(4, device=device), torch.ones(8, device=device)]
    left, right = (rank - 1) % size, (rank + 1) % size
    # Connected ranks only enqueue their calls, so no CPU is seen to wait.
    for group in groups:
        dist.all_reduce(tensors[0], group=group)
    for call in [dist.send, dist.recv] if rank == 0 else [dist.recv, dist.send]:
        call(tensors[0], right if call is dist.send else left)
    graphs = [capture(tensor) for tensor in tensors] if fault == "graphs" else []
    torch.cuda.synchronize()

    is_last = rank == size - 1
    if is_last:
        time.sleep(0.5)
        Path("fault_time").write_text(str(time.monotonic()))
    if fault == "mismatch":
        dist.all_reduce(tensors[is_last])
    elif fault == "graphs":
        graphs[is_last].replay()
    elif fault == "orders":
        for group in groups[:: -1 if is_last else 1]:
            dist.all_reduce(tensors[0], group=group)
    else:
        assert fault == "receives", fault
        for work in [dist.irecv(tensors[1][:4], left), dist.isend(tensors[0], right)]:
            work.wait()
    torch.cuda.synchronize()


if __name__ == "__main__":
    main()
