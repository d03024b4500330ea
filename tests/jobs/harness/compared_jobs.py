"""Runs the jobs of healthy_jobs.py with and without the guard, and compares how they end."""

import re
from dataclasses import dataclass, field

from harness.batch import run_batch
from harness.healthy_jobs import generate

AT_ONCE = 12  # They sleep for most of their time.


@dataclass
class Comparison:
    harmed: list[int] = field(default_factory=list)  # Seeds, as are the others.
    failed_unguarded: list[int] = field(default_factory=list)


def _outcome(folder):
    output = (folder / "output").read_text()
    files = {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "output"}
    # A warning that is withdrawn is allowed. Backends print times and process ids, so other lines may differ.
    return files, sorted(re.findall(r"^(?:finished|error\[\w+\]|\w+Error\b.*)", output, re.MULTILINE))


def compare(lab, seeds, backend, variables):
    jobs = {"plain": [], "guarded": []}
    for seed in seeds:
        text, ranks = generate(seed, backend)
        script = lab.folder / f"{backend}{seed}.py"
        script.write_text(text)
        for kind, listing in jobs.items():
            folder = script.with_suffix(f".{kind}")
            folder.mkdir()
            # With no grace, a wrong verdict does its harm before the job can end by itself.
            env = {"LOCKSTEP_GRACE": "0"}
            listing.append({"script": str(script), "ranks": ranks, "folder": str(folder), "env": env})
    for kind, listing in jobs.items():
        run_batch(lab, listing, {**variables, "LOCKSTEP": int(kind == "guarded"), "AT_ONCE": AT_ONCE})

    comparison = Comparison()
    for seed in seeds:
        plain, guarded = (_outcome(lab.folder / f"{backend}{seed}.{kind}") for kind in jobs)
        if plain[0]["status"] != b"0" or "finished" not in plain[1]:
            comparison.failed_unguarded.append(seed)
        elif guarded != plain:
            comparison.harmed.append(seed)
    return comparison
