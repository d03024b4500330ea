"""A job of two ranks that prints when it reached each stage of its start."""

import json
import os
import time


def main() -> None:
    started = time.monotonic()
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    import torch
    import torch.distributed as dist

    # The time of torch's import varies by more than we add. So it is left out, but for its last step,
    # which loads plug-ins such as ours.
    imported = time.monotonic()
    torch._import_device_backends()
    rank = int(os.fork() == 0)
    dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
    dist.all_reduce(torch.ones(1))
    first_call = time.monotonic()
    dist.destroy_process_group()
    if rank == 0:
        os.wait()
        print(json.dumps({"started": started, "imported": imported, "first_call": first_call}))


if __name__ == "__main__":
    main()
