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
def lab(tmp_path, tap_cache):
    lab = Lab(tmp_path, tap_cache)
    yield lab
    lab.close()


@pytest.fixture
def nccl(lab, request):
    return Nccl(lab, is_real=request.config.getoption("--gpu"))


@pytest.fixture
def make_hosts(lab):
    """make_hosts(count, **options) gives harness.hosts.Hosts, or skips the test."""
    with contextlib.ExitStack() as made:
        yield lambda count, **options: made.enter_context(contextlib.closing(Hosts(lab, count, **options)))


@pytest.fixture(scope="session")
def fork_servers():
    servers = []
    yield servers
    for server in servers:
        server.close()


@pytest.fixture
def spread(lab, fork_servers):
    """Starts a harness.spread.Spread. `cold` is for ranks that must import torch on their own host."""

    def start(*arguments, cold=False, **options):
        if not cold and not fork_servers:
            fork_servers.append(ForkServer({**lab.env, "TMPDIR": tempfile.gettempdir()}))
        return Spread(*arguments, server=None if cold else fork_servers[0], **options)

    return start
