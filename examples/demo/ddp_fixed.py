"""Train a small classifier with DDP on NCCL, and log the mean loss of each epoch."""

import argparse
import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn


def log_loss(epoch: int, loss: torch.Tensor) -> None:
    dist.all_reduce(loss, op=dist.ReduceOp.AVG)
    if dist.get_rank() == 0:
        print(f"epoch {epoch}: loss {loss.item():.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--timeout", type=int, default=600, help="of a collective, in seconds")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device, timeout=timedelta(seconds=parser.parse_args().timeout))

    torch.manual_seed(0)
    points = torch.randn(768, 16)
    labels = (points @ torch.randn(16, 4)).argmax(dim=1)
    mine = slice(dist.get_rank(), None, dist.get_world_size())
    batches = list(zip(points[mine].to(device).split(32), labels[mine].to(device).split(32), strict=True))
    net = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4)).to(device)
    model = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

    for epoch in range(1, 4):
        for x, y in batches:
            loss = nn.functional.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        log_loss(epoch, loss.detach())

    if dist.get_rank() == 0:
        torch.save(net.state_dict(), "epoch3.pt")
        print("finished")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
