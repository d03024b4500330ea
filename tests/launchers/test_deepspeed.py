"""DeepSpeed's launcher with a hostfile, through the real pdsh."""

from pathlib import Path

import pytest

from harness import BIN, guarded
from harness.clusters import install_ssh, need
from harness.launched import assert_diagnosed, assert_reported_last, assert_silent
from harness.scripts import COUNTED, PAUSE, SKIPPED_CALL

pytestmark = pytest.mark.launchers


@pytest.fixture
def hosts(lab, make_hosts):
    need("deepspeed", "pdsh")
    hosts = make_hosts(3)
    lab.env.update(HOME=lab.scratch, DS_ACCELERATOR="cpu")
    install_ssh(lab, hosts, DS_ACCELERATOR="cpu")
    (lab.folder / "hostfile").write_text("host1 slots=1\nhost2 slots=1\n")
    return hosts


def deepspeed(script, *options):
    return [BIN / "deepspeed", "--hostfile", "hostfile", "--master_addr=host1", *options, script]


def test_a_healthy_job_keeps_the_users_own_forwarding(lab, hosts):
    (lab.folder / ".deepspeed_env").write_text("MINE=kept\n")
    script = lab.script('say(*map(os.environ.get, ["LOCKSTEP_HTML", "MINE", "UNLISTED"]))\n' + COUNTED)
    page = lab.folder / '%h $(exit 1) "a;b".html'
    result = hosts[0].run(guarded(deepspeed(script), "--html", page), env={"UNLISTED": "dropped"})
    assert_silent(result, ranks=2)
    assert result.stdout.count(f"{page} kept None") == 2
    assert (lab.folder / ".deepspeed_env").read_text() == "MINE=kept\n"


def test_the_secret_is_on_no_command_line_and_in_no_log(lab, hosts):
    job = hosts[0].start(guarded(deepspeed(lab.script(PAUSE + COUNTED))))
    job.wait_for("ready", count=2)
    [secret] = [path.read_bytes() for path in lab.folder.glob(".lockstep-run-*")]
    lines = b"".join(Path(f"/proc/{pid}/cmdline").read_bytes() for pid in hosts[0].pids())
    lab.touch("go")
    result = job.finish()
    assert_silent(result, ranks=2)
    shown = lines + (result.stdout + result.stderr).encode()
    assert b"PYTHON_LOCKSTEP=" in lines and secret not in shown and secret.hex().encode() not in shown


def test_a_broken_job(lab, hosts):
    script = lab.script(SKIPPED_CALL)
    assert_reported_last(hosts[0].run(guarded(deepspeed(script), "--grace=1")), lab.folder, script)


def test_a_broken_job_with_a_launcher_on_each_host(lab, hosts):
    script = lab.script(SKIPPED_CALL)
    jobs = [
        node.start(guarded(deepspeed(script, "--no_ssh", f"--node_rank={index}"), "--grace=1"))
        for index, node in enumerate(hosts[1:])
    ]
    assert [job.finish().status for job in jobs] == [86, 86]
    assert_diagnosed(lab.folder, script)
