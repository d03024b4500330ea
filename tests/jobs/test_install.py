"""Each way to install, in a new environment outside the checkout. Slow: run by `make test-install`."""

import importlib.metadata
import shutil
import subprocess

import pytest

from harness import BIN, PYTHON, ROOT

pytestmark = pytest.mark.install


def wheel(folder):
    subprocess.run(
        [BIN / "uv", "build", "--wheel", "--python", PYTHON, "--out-dir", folder, ROOT], check=True
    )
    return next(folder.glob("*.whl"))


def git_url(_):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_demos_job_is_diagnosed(lab, source):
    env = lab.scratch / "an environment é"
    python = env / "bin/python"
    subprocess.run([BIN / "uv", "venv", "--seed", "--python", PYTHON, env], check=True)
    # The versions that are here already, so uv links them from its cache.
    pins = [f"{name}=={importlib.metadata.version(name)}" for name in ("torch", "accelerate")]
    subprocess.run([BIN / "uv", "pip", "install", "--python", python, *pins], check=True)
    subprocess.run([python, "-m", "pip", "install", source(lab.scratch)], check=True)

    demo = shutil.copytree(ROOT / "examples/demo", lab.folder / "demo")
    # With a new cache, the tap must be built from what was installed.
    result = lab.run(
        [python, demo / "run.py"], env={"LOCKSTEP_CACHE": lab.scratch / "a cache é", "PATH": "/usr/bin:/bin"}
    )
    assert (result.status, result.headlines) == (0, ["mismatch", "mismatch"])
    shutil.rmtree(env)  # Or pytest would keep gigabytes.
