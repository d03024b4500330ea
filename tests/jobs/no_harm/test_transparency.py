"""`lockstep run` passes on input, output, terminal, signals and status untouched."""

import os
import signal
import time
from pathlib import Path

import pytest

from harness import PYTHON, forkrun, free_port, guarded, wait_until
from harness.scripts import MISMATCH, PAUSE
from harness.terminal import Terminal

# Names each signal that arrives, until none has for a second.
SIGNAL_LOG = """
import signal
wanted = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print("ready")
info = signal.sigwaitinfo(wanted)
while info:
    print("got", signal.Signals(info.si_signo).name)
    info = signal.sigtimedwait(wanted, 1)
raise SystemExit(7)
"""


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP"])
def test_a_signal_reaches_the_job_once(lab, name):
    job = lab.start(guarded([PYTHON, "-c", SIGNAL_LOG]))
    job.wait_for("ready")
    job.process.send_signal(signal.Signals[name])
    result = job.finish()
    assert (result.status, result.stdout) == (7, f"ready\ngot {name}\n")


def pids_with(job, words):
    """As `pgrep -f` finds them."""
    return [pid for pid in sorted(job.pids()) if words.encode() in Path(f"/proc/{pid}/cmdline").read_bytes()]


@pytest.mark.parametrize("pattern", ["sigwaitinfo", "lockstep\0run"], ids=["the job's", "ours"])
def test_a_signal_sent_by_a_pattern_reaches_the_job_once(lab, pattern):
    job = lab.start(guarded([PYTHON, "-c", SIGNAL_LOG]))
    job.wait_for("ready")
    wait_until(lambda: len(pids_with(job, "sigwaitinfo")) == 3 and pids_with(job, "[witness]"), "the witness")
    for pid in pids_with(job, pattern):
        os.kill(pid, signal.SIGUSR1)
    assert job.finish().stdout == "ready\ngot SIGUSR1\n"


def test_a_pattern_that_the_job_has_lost_by_exec_still_reaches_it(lab):
    (lab.folder / "job.sh").write_text('exec "$@"')
    job = lab.start(guarded(["sh", "job.sh", PYTHON, "-c", SIGNAL_LOG]))
    job.wait_for("ready")
    wait_until(lambda: pids_with(job, "job.sh") == [job.process.pid], "the witness to drop the word")
    job.process.terminate()
    assert job.finish().stdout == "ready\ngot SIGTERM\n"


def test_a_stray_signal_to_the_witness_hides_no_later_one(lab):
    job = lab.start(guarded([PYTHON, "-c", SIGNAL_LOG]))
    job.wait_for("ready")
    (witness,) = wait_until(lambda: pids_with(job, "[witness]"), "the witness")
    os.kill(witness, signal.SIGTERM)
    time.sleep(3)
    job.process.terminate()
    assert job.finish().stdout == "ready\ngot SIGTERM\n"


def test_ctrl_c_reaches_the_job_once(lab):
    with Terminal(lab, guarded([PYTHON, "-c", SIGNAL_LOG])) as terminal:
        terminal.wait_for("ready")
        terminal.type("\x03")
        assert terminal.finish().status == 7
        assert terminal.screen.count("got SIGINT") == 1


def test_ctrl_c_on_a_training_job_is_no_fault(lab):
    script = lab.script('say("ready")\nwhile True: dist.all_reduce(torch.ones(4))')
    with Terminal(lab, guarded(forkrun(script))) as terminal:
        terminal.wait_for("ready", count=2)
        terminal.type("\x03")
        result = terminal.finish()
        assert (result.status, result.reports) == (128 + signal.SIGINT, [])
        assert "KeyboardInterrupt" in terminal.screen and "error[" not in terminal.screen


def test_preemption_by_sigterm_is_no_fault(lab):
    job = lab.start(guarded(forkrun(lab.script(PAUSE))))
    job.wait_for("ready", count=2)
    job.process.terminate()
    result = job.finish()
    assert (result.status, result.reports, result.headlines) == (128 + signal.SIGTERM, [], [])


SAVES_WHEN_WARNED = """
    warned = []
    for number in (signal.SIGUSR1, signal.SIGTERM):
        signal.signal(number, lambda *_: warned.append(True))
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    say("ready")
    while not warned:
        time.sleep(0.05)
"""


def warn_as_a_scheduler_does(lab, script, signum):
    # A launcher that lives through the signal, and ends no rank because another has ended.
    launcher = 'trap "" USR1 TERM; for rank in 0 1; do RANK=$rank "$@" & done; wait'
    env = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    job = lab.start(guarded(["sh", "-c", launcher, "sh", PYTHON, script]), env=env)
    job.wait_for("ready", count=2)
    job.monitor()
    for pid in job.pids():
        os.kill(pid, signum)
    return job.finish()


@pytest.mark.slow
def test_ranks_that_save_and_ask_to_be_requeued_are_no_fault(lab):
    script = lab.script(SAVES_WHEN_WARNED + "    time.sleep(4 * (rank == 0))\n    sys.exit(99)", init=False)
    result = warn_as_a_scheduler_does(lab, script, signal.SIGUSR1)
    assert (result.status, result.reports, result.headlines, result.warnings) == (0, [], [], [])


@pytest.mark.slow
def test_a_long_save_is_no_fault_of_the_rank_that_raised_at_the_signal(lab):
    script = lab.script("""
        def save_and_stop(*_):
            time.sleep(70 * (rank == 0))
            raise LookupError("pre-empted")

        signal.signal(signal.SIGTERM, save_and_stop)
        say("ready")
        time.sleep(600)
    """)
    result = warn_as_a_scheduler_does(lab, script, signal.SIGTERM)
    assert (result.reports, result.headlines, result.warnings) == ([], [], [])


def test_a_hail_of_signals_makes_the_monitor_lose_no_rank(lab):
    job = lab.start(guarded(forkrun(lab.script(PAUSE + MISMATCH))))
    job.wait_for("ready", count=2)
    monitor, _ = job.monitor()
    for _ in range(300_000):
        os.kill(monitor, signal.SIGUSR1)
    lab.touch("go")
    job.finish().assert_finding("mismatch")


def test_the_save_after_a_sigterm_is_still_guarded(lab):
    save = "    time.sleep(4)\n    dist.barrier() if rank else dist.all_reduce(torch.ones(3))  # <- here"
    script = lab.script(SAVES_WHEN_WARNED + save, init=False)
    result = warn_as_a_scheduler_does(lab, script, signal.SIGTERM)
    result.assert_finding("mismatch", marked_in=script)
    assert result.warnings == []


def test_the_job_starts_with_the_same_signals_and_descriptors(lab):
    show = ["sh", "-c", "grep -E 'SigBlk|SigIgn' /proc/self/status; ls /proc/self/fd; cat <&7"]
    caller = ["sh", "-c", 'trap "" HUP; echo seven | "$@" 7<&0', "sh"]
    plain, watched = lab.run([*caller, *show]), lab.run([*caller, *guarded(show)])
    assert plain.stdout.endswith("seven\n")
    assert watched.stdout == plain.stdout


def test_input_and_pdb_work_in_a_rank(lab):
    script = lab.script(
        """
        rank = int(os.fork() == 0)
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        if rank == 0:
            say("hello", input("name? "))
            breakpoint()
        dist.barrier()
        dist.destroy_process_group()
        if rank == 0:
            os.wait()
        """,
        init=False,
    )
    with Terminal(lab, guarded([PYTHON, script], "--require")) as terminal:
        terminal.wait_for("name? ")
        terminal.type("Ada\n")
        terminal.wait_for("(Pdb) ")
        terminal.type("p dist.get_world_size() * 617\ncontinue\n")
        terminal.finish().assert_healthy()
        assert "hello Ada" in terminal.screen and "1234" in terminal.screen


@pytest.mark.parametrize(
    ("env", "coloured"), [({}, True), ({"NO_COLOR": 1}, False)], ids=["plain", "NO_COLOR"]
)
def test_the_report_on_a_terminal(lab, env, coloured):
    with Terminal(lab, guarded(forkrun(lab.script(MISMATCH))), env) as terminal:
        terminal.finish().assert_finding("mismatch")
        assert "help" in terminal.screen
        assert ("\x1b[" in terminal.screen) == coloured


def test_bytes_and_arguments_pass_unchanged(lab):
    data = lab.scratch / "input"
    data.write_bytes(os.urandom(1 << 20))
    with data.open("rb") as stdin, (lab.scratch / "output").open("wb") as stdout:
        assert lab.run(guarded(["cat"]), stdin=stdin, stdout=stdout).status == 0
    assert (lab.scratch / "output").read_bytes() == data.read_bytes()

    words = ["--report", "--", "", "a b", "--help"]
    command = [word for word in guarded([]) if word != "--"]
    assert lab.run([*command, "printf", "<%s>", *words]).stdout == "".join(f"<{word}>" for word in words)


def test_the_status_is_the_commands_own(lab):
    assert lab.run(guarded(["sh", "-c", "exit 42"])).status == 42
    assert lab.run(guarded(["sh", "-c", "kill -TERM $$"])).status in (-signal.SIGTERM, 128 + signal.SIGTERM)


def test_a_command_that_cannot_start(lab):
    (lab.folder / "notes.txt").touch()
    for command, status in ("./notes.txt", 126), ("no-such-launcher", 127):
        result = lab.run(guarded([command]))
        assert (result.status, command in result.stderr, result.warnings) == (status, True, [])
