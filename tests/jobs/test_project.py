"""The scripts behind `make`, where a machine lacks something."""

import ast

import pytest

from harness import PYTHON, ROOT, cases, nccl


def test_without_rights_the_one_command_to_run_is_printed(lab):
    # A machine that lacks one package, where we are not root and sudo wants a password.
    fakes = {
        "id": "echo 1000",
        "sudo": "exit 1",
        "apt-get": "touch ran-apt-get",
        "dpkg-query": 'case "$*" in *libfmt-dev) exit 1 ;; *) printf installed ;; esac',
    }
    for name, body in fakes.items():
        (lab.scratch / name).write_text(f"#!/bin/sh\n{body}\n")
        (lab.scratch / name).chmod(0o755)
    command = [ROOT / "scripts/system-packages", "build", PYTHON]
    result = lab.run(command, env={"PATH": f"{lab.scratch}:{lab.env['PATH']}"})
    (advice,) = (line for line in result.stderr.splitlines() if "sudo" in line)
    assert result.status == 1 and advice.endswith('--no-install-recommends libfmt-dev"')
    assert not (lab.folder / "ran-apt-get").exists()


def test_without_a_gpu_test_gpu_fails_and_says_so(lab):
    result = lab.run([ROOT / "scripts/test-gpu", PYTHON], env={"CUDA_VISIBLE_DEVICES": ""})
    assert result.status != 0 and "Nothing was tested" in result.stderr and "no GPU" in result.stderr


@pytest.mark.parametrize("kind", ["healthy", "faulty"])
def test_a_case_moved_to_nccl_keeps_its_lines_and_loses_gloo(tmp_path, kind):
    for script in cases.scripts(kind):
        moved = nccl.move(script, cases.expectation(script), tmp_path).read_text()
        ast.parse(moved + (tmp_path / "on_gpu.py").read_text())
        assert moved.count("\n") == script.read_text().count("\n")
        assert "gloo" not in moved and '"cpu"' not in moved and "cpu=True" not in moved
