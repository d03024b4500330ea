"""Python, with nccl_like in place of Gloo in it and in every process that it starts.

usage: python tests/nccl_like/run.py SCRIPT [ARGUMENT...]
       python tests/nccl_like/run.py -m torch.distributed.run --nproc-per-node 2 SCRIPT
"""

import os
import sys

import nccl_like

if __name__ == "__main__":
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], {**os.environ, **nccl_like.environment()})
