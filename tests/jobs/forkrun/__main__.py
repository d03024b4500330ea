"""A quick stand-in for torchrun: it imports torch once, and forks the ranks.

usage: python tests/jobs/forkrun RANKS SCRIPT [ARGUMENT...]

For one host of several, set MASTER_PORT, and FORKRUN_PLACE to "HOST FIRST_RANK WORLD_SIZE MASTER_ADDR", with
hosts numbered from 0.

With FORKRUN_SERVER, a guarded job is forked from programs/fork_server.py, which has imported torch already.

The work is done in sitecustomize.py, while the interpreter starts. Each rank then runs the script as
`python SCRIPT` does: with no frame of ours on its stack, and through the usual exit. With FORKRUN_QUICK_EXIT,
that exit stops short of torch's C++ destructors.
"""

import os
import sys
from pathlib import Path

ranks, *script = sys.argv[1:]
if (server := os.environ.get("FORKRUN_SERVER")) and os.environ.get("LOCKSTEP") == "1":
    client = Path(__file__).resolve().parents[1] / "programs/fork_client.py"
    os.execv(sys.executable, [sys.executable, "-IS", client, server, ranks, *script])
path = os.pathsep.join(filter(None, [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH")]))
os.execve(sys.executable, [sys.executable, *script], {**os.environ, "PYTHONPATH": path, "FORKRUN": ranks})
