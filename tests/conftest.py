"""Fixtures for every test that runs a job. harness/__init__.py in tests/jobs shows how to use them."""

import contextlib
import importlib.metadata
import os
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

from harness import LOCKSTEP, ROOT, Lab  # noqa: E402
from harness.hosts import Hosts  # noqa: E402
from harness.nccl import Nccl  # noqa: E402
from harness.spread import ForkServer, Spread  # noqa: E402


def pytest_configure():
    # A background job ignores Ctrl-C, and one under nohup a hang-up; the tests' jobs would inherit that.
    for signum in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        if signal.getsignal(signum) == signal.SIG_IGN:
            signal.signal(signum, lambda *_: None)


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the NCCL jobs on GPUs, not on the stand-in")


def pytest_report_header():
    return f"torch {importlib.metadata.version('torch')}"


@pytest.fixture(scope="session")
def tap_cache():
    """One cache for all tests, as the tap is slow to build."""
    cache = Path(os.environ.get("LOCKSTEP_CACHE", ROOT / "build/tap-cache")).absolute()
    env = {**os.environ, "LOCKSTEP_CACHE": str(cache)}
    doctor = subprocess.run([LOCKSTEP, "doctor"], env=env, capture_output=True, text=True)
    assert doctor.returncode == 0, doctor.stdout + doctor.stderr
    return cache


@pytest.fixture
def lab(tmp_path, tap_cache, request):
    lab = Lab(tmp_path, tap_cache)
    # Harm can come at the very end of a process too.
    if "no_harm" not in str(request.path.relative_to(ROOT)) and request.path.parent.name != "nccl":
        lab.env["FORKRUN_QUICK_EXIT"] = "1"
    yield lab
    lab.close()


@pytest.fixture
def nccl(lab, request, fork_server):
    """On the stand-in, its guarded jobs are warm unless the test is marked `cold`."""
    is_real = request.config.getoption("--gpu")
    return Nccl(lab, is_real, None if is_real or request.node.get_closest_marker("cold") else fork_server)


@pytest.fixture
def make_hosts(lab):
    """make_hosts(count, **options) gives harness.hosts.Hosts, or skips the test."""
    with contextlib.ExitStack() as made:
        yield lambda count, **options: made.enter_context(contextlib.closing(Hosts(lab, count, **options)))


@pytest.fixture(scope="session")
def fork_servers():
    servers = {}
    yield servers
    for server in servers.values():
        server.close()


@pytest.fixture
def fork_server(lab, fork_servers):
    """Gives the server whose torch was imported with these further variables."""

    def server_for(**variables):
        key = tuple(sorted(variables.items()))
        if key not in fork_servers:
            fork_servers[key] = ForkServer({**lab.env, **variables, "TMPDIR": tempfile.gettempdir()})
        return fork_servers[key]

    return server_for


@pytest.fixture
def warm(lab, fork_server, request):
    """Spares each guarded forkrun its `import torch`, unless the test is marked `cold`.

    The ranks then do not descend from the job's command, and Job.pids() does not find them.
    """
    if not request.node.get_closest_marker("cold"):
        lab.env["FORKRUN_SERVER"] = fork_server().address


@pytest.fixture
def spread(fork_server):
    """Starts a harness.spread.Spread. `cold` is for ranks that must import torch on their own host."""

    def start(*arguments, cold=False, **options):
        return Spread(*arguments, server=None if cold else fork_server(), **options)

    return start
