"""A working directory, an environment and a board folder for one test, and the jobs it starts."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
import textwrap
import time
import uuid
from pathlib import Path

from harness.commands import BIN
from harness.result import Result

# Only a hang reaches these, however busy the machine is.
TIME_LIMIT_S = 180
LINGER_LIMIT_S = 20

PRELUDE = """\
import os, signal, sys, time
from pathlib import Path

import torch
import torch.distributed as dist


def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\\n").encode())  # In one piece, as ranks share the file.


def wait_for_file(name):
    while not os.path.exists(name):
        time.sleep(0.01)


"""
INIT = 'dist.init_process_group("gloo")\nrank = dist.get_rank()\n'


def wait_until(condition, what, limit=TIME_LIMIT_S):
    deadline = time.monotonic() + limit
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {limit} s for {what}"
        time.sleep(0.02)
    return value


def _read(path):
    with contextlib.suppress(OSError):
        return path.read_bytes()
    return b""


class Job:
    """A running command, with everything that descends from it."""

    def __init__(self, lab, command, env, cwd, popen):
        self._lab = lab
        self._cwd = cwd
        self._token = uuid.uuid4().hex
        self._old_reports = set(cwd.rglob("*.json"))
        self._logs = [lab.scratch / f"{self._token}.{stream}" for stream in ("out", "err")]
        self.command = [str(word) for word in command]
        env = {**lab.env, **env, "TEST_JOB": self._token}
        env = {name: str(value) for name, value in env.items() if value is not None}
        with self._logs[0].open("ab") as out, self._logs[1].open("ab") as err:
            popen = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err, **popen}
            self.process = subprocess.Popen(self.command, cwd=cwd, env=env, start_new_session=True, **popen)

    @property
    def stdout(self):
        return self._logs[0].read_text(encoding="utf-8", errors="replace")

    @property
    def stderr(self):
        return self._logs[1].read_text(encoding="utf-8", errors="replace")

    def pids(self):
        """Found by their environment, since ranks and the monitor leave the process group."""
        token = self._token.encode()
        return [int(at.name) for at in Path("/proc").glob("[0-9]*") if token in _read(at / "environ")]

    def monitors(self):
        lines = {pid: os.fsdecode(_read(Path(f"/proc/{pid}/cmdline"))).split("\0") for pid in self.pids()}
        return [(pid, Path(line[1])) for pid, line in lines.items() if line[0].endswith("lockstep-monitor")]

    def monitor(self):
        """The pid of this job's monitor and the path of its board. Call it once the world has formed.

        The rendezvous has a monitor of its own, so this waits for that one to leave.
        """
        return wait_until(lambda: len(found := self.monitors()) == 1 and found[0], "a single monitor")

    def monitor_of(self, pid):
        """The monitor's pid, once it has that rank open and so can learn how it ends."""
        monitor, _ = self.monitor()
        descriptors = Path(f"/proc/{monitor}/fdinfo")
        line = b"Pid:\t%d\n" % pid
        wait_until(lambda: any(line in _read(at) for at in descriptors.iterdir()), f"a watch on {pid}")
        return monitor

    def wait_for(self, pattern, count=1):
        """Wait until the output has matched so many times, and return the matches."""

        def matches():
            ended = self.process.poll() is not None
            found = re.findall(pattern, self.stdout + self.stderr)
            assert len(found) >= count or not ended, f"the job ended before it printed {pattern!r}"
            return found if len(found) >= count else None

        return wait_until(matches, repr(pattern))

    def finish(self, boards_left=0, limit=TIME_LIMIT_S):
        """Wait for the end. `boards_left` is for jobs beside others; None checks nothing."""
        status = self.process.wait(limit)
        wait_until(lambda: not self.pids(), "the job's last process to leave", LINGER_LIMIT_S)
        if boards_left is not None:
            assert len(self._lab.boards()) == boards_left, f"left behind: {self._lab.boards()}"
        reports = sorted(set(self._cwd.rglob("*.json")) - self._old_reports)
        return Result(status, self.stdout, self.stderr, reports)

    def kill(self):
        """SIGKILL everything at once, as a scheduler does: nothing gets to see another die."""
        while pids := self.pids():
            for signum in (signal.SIGSTOP, signal.SIGKILL):
                for pid in pids:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signum)
        self.process.wait()


class Lab:
    def __init__(self, root, cache):
        self.folder, self.board_dir = root / "work", root / "boards"
        self.folder.mkdir()
        self.board_dir.mkdir()
        # Not under `root`: data workers make sockets here, whose paths must be short.
        self.scratch = Path(tempfile.mkdtemp(prefix="lab-"))
        foreign = ("LOCKSTEP", "SLURM_", "MASTER_", "CASE_", "NO_COLOR", "PYTHONDONTWRITEBYTECODE")
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
        self.env.update(
            PATH=f"{BIN}{os.pathsep}{os.environ['PATH']}",
            LOCKSTEP_CACHE=cache,
            LOCKSTEP_BOARD_DIR=self.board_dir,
            TMPDIR=self.scratch,  # The tap has a spare cache there.
            GLOO_SOCKET_IFNAME="lo",
            OMP_NUM_THREADS="1",
            PYTHONUNBUFFERED="1",
        )
        self._jobs = []

    def script(self, body, name="train.py", init=True):
        """Write a rank's program. It starts with PRELUDE and, unless `init` is false, with INIT."""
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(PRELUDE + (INIT if init else "") + textwrap.dedent(body), encoding="utf-8")
        return path

    def start(self, command, env=None, cwd=None, **popen):
        """`env` adds to the lab's, where None removes a variable. The rest goes to Popen."""
        self._jobs.append(Job(self, command, env or {}, cwd or self.folder, popen))
        return self._jobs[-1]

    def run(self, command, **options):
        return self.start(command, **options).finish()

    def touch(self, name):
        """Release the ranks that are in wait_for_file(name)."""
        (self.folder / name).touch()

    def boards(self):
        return sorted(self.board_dir.iterdir())

    def close(self):
        for job in self._jobs:
            job.kill()
            # pytest shows this if the test failed.
            print(f"$ {shlex.join(job.command)}\n{job.stdout[-3000:]}\n{job.stderr[-9000:]}")
        shutil.rmtree(self.scratch, ignore_errors=True)
