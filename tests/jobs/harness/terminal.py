"""Runs a job on a pseudo-terminal of its own, as from a user's shell."""

import contextlib
import os
import pty

from harness.lab import wait_until


class Terminal:
    def __init__(self, lab, command, env=None):
        self._master, slave = pty.openpty()
        os.set_blocking(self._master, False)
        self._screen = b""
        # The job is a session leader, so the first terminal that it opens by name becomes its own.
        adopt = ["sh", "-c", 'exec "$@" <>"$0" >&0 2>&0', os.ttyname(slave)]
        self.job = lab.start([*adopt, *command], env={"TERM": "xterm", **(env or {})})
        self._slave = slave

    @property
    def screen(self):
        with contextlib.suppress(BlockingIOError):
            while True:
                self._screen += os.read(self._master, 65536)
        return self._screen.decode(errors="replace")

    def wait_for(self, text, count=1):
        def shown():
            ended = self.job.process.poll() is not None
            found = self.screen.count(text) >= count
            assert found or not ended, f"the job ended before it showed {text!r}"
            return found

        wait_until(shown, repr(text))

    def type(self, keys):
        os.write(self._master, keys.encode())

    def finish(self):
        # Keep reading, or a job with much to say would block.
        wait_until(lambda: self.screen is not None and self.job.process.poll() is not None, "the job to end")
        return self.job.finish()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        print(self.screen[-9000:])
        os.close(self._slave)
        os.close(self._master)
