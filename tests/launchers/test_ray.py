"""Ray Train, on a cluster that was started without the guard."""

import textwrap

import pytest

from harness import PYTHON
from harness.clusters import start_ray
from harness.launched import assert_diagnosed
from harness.scripts import COUNTED, SKIPPED_CALL

pytestmark = pytest.mark.launchers

FIT = """
import ray
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

ray.init(runtime_env={"env_vars": {"MINE": "kept"}})
TorchTrainer(
    train, scaling_config=ScalingConfig(num_workers=2), run_config=RunConfig(storage_path=os.environ["HOME"])
).fit()
"""

RAY_FIRST = """
import os, ray

ray.init()
os.environ["LOCKSTEP"] = "1"
import torch

print("workers have", ray.get(ray.remote(lambda: os.environ.get("LOCKSTEP")).remote()))
"""


def driver(lab, body):
    start = 'def train():\n    assert os.environ["MINE"] == "kept"\n    rank = dist.get_rank()\n'
    # Ray destroys the group itself.
    body = body.replace("dist.destroy_process_group()\n", "")
    return lab.script(start + textwrap.indent(body, "    ") + FIT, init=False)


def test_the_drivers_variable_guards_the_workers(lab, make_hosts):
    hosts = make_hosts(2)
    start_ray(lab, hosts)
    env = {"LOCKSTEP": 1, "LOCKSTEP_GRACE": 1, "RAY_DEDUP_LOGS": 0}

    healthy = hosts[0].run(
        [PYTHON, driver(lab, COUNTED + "say(os.uname().nodename, 'took part')\n")], env=env
    )
    healthy.assert_healthy()
    assert healthy.stdout.count("finished under guard") == 2 and "lockstep:" not in healthy.stderr
    assert all(f"{host.name} took part" in healthy.stdout for host in hosts)

    script = driver(lab, SKIPPED_CALL)
    broken = hosts[0].run([PYTHON, script], env=env)
    assert broken.status != 0 and broken.headlines == ["mismatch"]
    assert_diagnosed(lab.folder, script)

    early = lab.folder / "early.py"
    early.write_text(RAY_FIRST)
    result = hosts[0].run([PYTHON, early], env=env)
    assert ("workers have 1" in result.stdout, result.warnings) == (True, [])
    # Too late for the hook.
    result = hosts[0].run([PYTHON, early])
    assert "workers have None" in result.stdout and "the workers are unguarded" in result.warnings[0]
    assert hosts[0].run([PYTHON, early], env={"LOCKSTEP_REQUIRE": 1}).status == 125

    for host in hosts:
        assert host.shell(f"! grep -rl 'via external connectivity' {lab.scratch}/ray/") == ""
