"""Train a small classifier with Accelerate, and save a checkpoint after each epoch."""

import argparse
from datetime import timedelta
from pathlib import Path

import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def save_checkpoint(accelerator: Accelerator, model: nn.Module, path: Path) -> None:
    if accelerator.is_main_process:
        accelerator.wait_for_everyone()
        accelerator.save(accelerator.unwrap_model(model).state_dict(), path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--timeout", type=int, default=1800, help="of a collective, in seconds")
    timeout = timedelta(seconds=parser.parse_args().timeout)
    group = InitProcessGroupKwargs(backend="gloo", timeout=timeout)
    accelerator = Accelerator(cpu=True, kwargs_handlers=[group])

    torch.manual_seed(0)
    points = torch.randn(1024, 16)
    labels = (points @ torch.randn(16, 4)).argmax(dim=1)
    loader = DataLoader(TensorDataset(points, labels), batch_size=32)
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    for epoch in range(1, 4):
        for x, y in loader:
            loss = nn.functional.cross_entropy(model(x), y)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        accelerator.print(f"epoch {epoch}: loss {loss.item():.3f}", flush=True)
        save_checkpoint(accelerator, model, Path(f"epoch{epoch}.pt"))

    accelerator.print("finished")
    accelerator.end_training()


if __name__ == "__main__":
    main()
