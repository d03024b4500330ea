"""A backend for tests that moves CPU tensors through Gloo, and waits and fails as NCCL does.

Any of these turns an unmodified script's Gloo groups into groups of this backend:

    python tests/nccl_like/run.py script.py    # takes whatever `python` takes
    env = nccl_like.environment()              # for a command and all of its children
    nccl_like.install()                        # for this process

- A call returns once it is enqueued, and so does Work.wait(). Only a barrier blocks.
- A group's collectives run in order, and so do the sends and receives between two of its ranks.
- A call is awaited if it is synchronous, or once its Work was waited for or asked for its future. The
  rank's later calls, on any group and from any thread, start only when it has ended.
- The CPU blocks at the next item(), tolist() or torch.save(), or the next op on an awaited call's buffer.
- A dead peer or unequal sizes are silent until the group's timeout, and then the process aborts.
- Tags are ignored, and there is no recv from any source and no monitored_barrier.
- destroy_process_group waits for the group's calls, and abort() releases whoever waits for them.
  torch 2.6 passes neither on to a custom backend, and does not coalesce batch_isend_irecv for one.

dist.get_backend() still answers "gloo", so that libraries keep their tensors on the CPU.
"""

import atexit
import fcntl
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import shlex
import subprocess
import sys
import sysconfig
from datetime import timedelta
from pathlib import Path

NAME = "nccl_like"
HERE = Path(__file__).resolve().parent
LIBRARY = "_nccl_like.so"

# Older releases share their Python types only with a module that names their own compiler.
PRINT_ABI_FLAGS = """
import torch

print(f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}")
for name in ("PYBIND11_COMPILER_TYPE", "PYBIND11_STDLIB", "PYBIND11_BUILD_ABI"):
    if value := getattr(torch._C, f"_{name}", None):
        print(f'-D{name}="{value}"')
"""


def _compile(target):
    # Importing torch here would come back to install(), if environment() is in force.
    env = {**os.environ, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    abi = subprocess.check_output([sys.executable, "-c", PRINT_ABI_FLAGS], env=env, text=True).split()
    torch_folder = Path(importlib.util.find_spec("torch").origin).parent
    headers = [torch_folder / "include", sysconfig.get_path("include")]
    command = [*shlex.split(os.environ.get("CXX", "c++")), "-std=c++20", "-shared", "-fPIC", "-pthread"]
    # Without NDEBUG, RecordFunction has another layout than in torch's own libraries.
    command += ["-DNDEBUG", "-fvisibility=hidden", *abi]
    command += [*(f"-isystem{folder}" for folder in headers), HERE / "backend.cpp", "-o", target]
    command += [f"-L{torch_folder / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"]
    subprocess.run(command, check=True)


@functools.cache
def build():
    """Compile once for these sources, this torch and this Python. Returns the folder of the result."""
    key = hashlib.sha256(f"{importlib.metadata.version('torch')} {sys.version}".encode())
    for source in ("backend.cpp", "device.h", "stream.h", "nccl_like.py"):
        key.update((HERE / source).read_bytes())
    folder = HERE.parents[1] / "build" / NAME / key.hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / LIBRARY).exists():
            # With this on the path, `import torch` calls install().
            info = folder / f"{NAME}-0.dist-info"
            info.mkdir(exist_ok=True)
            (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {NAME}\nVersion: 0\n")
            (info / "entry_points.txt").write_text(f"[torch.backends]\n{NAME} = {NAME}:install\n")
            _compile(folder / "partial.so")
            (folder / "partial.so").replace(folder / LIBRARY)
    return folder


def environment():
    """The variables to add. They leave no frame of ours on a rank's stack."""
    path = [str(build()), str(HERE), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, path))}


@functools.cache
def _native():
    import torch

    spec = importlib.util.spec_from_file_location("_nccl_like", build() / LIBRARY)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    # These reach a tensor's memory without any op.
    for method in ("tolist", "untyped_storage"):
        module.synchronize_before(torch.Tensor, method)
    # A GPU needs no help to finish what a rank enqueued last; our threads need the process.
    atexit.register(module.synchronize)
    return module


def _create(store, rank, size, timeout):
    import torch.distributed as dist

    gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
    # From here on it is for the watchdog to time out, and the group's timeout may yet be raised.
    set_timeout = getattr(gloo, "set_timeout", None) or gloo._set_default_timeout
    set_timeout(timedelta(days=1))
    return _native().wrap(gloo, timeout)


def install():
    """Give every later group this backend where it would have had Gloo."""
    from torch.distributed import distributed_c10d as c10d

    if NAME in c10d.Backend.backend_list:
        return
    c10d.Backend.register_backend(NAME, _create, devices=["cpu"])
    types = c10d.Backend.backend_type_map
    types["gloo"] = types[NAME]
    parse = c10d.BackendConfig.__init__

    # Every way of making a group comes through here, and so does the guard when it asks for the backend.
    def parse_and_replace(config, backend):
        parse(config, backend)
        types["gloo"] = types[NAME]  # Again, because newer releases register Gloo on first use.
        for device, name in config.device_backend_map.items():
            if name == "gloo":
                config.device_backend_map[device] = NAME

    c10d.BackendConfig.__init__ = parse_and_replace
