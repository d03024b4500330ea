"""Run clang-tidy in parallel, also on the sources that CMake never compiles because they need torch."""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def torch_flags() -> list[str]:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        sys.exit("tidy.py: torch is not installed: run `make lint`")
    include = Path(spec.origin).parent / "include"
    system = [include, include / "torch/csrc/api/include", sysconfig.get_path("include")]
    return ["-std=c++20", "-Isrc", "-DUSE_C10D_GLOO", *(f"-isystem{folder}" for folder in system)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the folder that has compile_commands.json")
    parser.add_argument("sources", type=Path, nargs="+")
    args = parser.parse_args()

    database = json.loads((args.build / "compile_commands.json").read_text())
    known = {Path(entry["file"]).resolve() for entry in database}

    def tidy(source: Path) -> bool:
        flags = ["-p", str(args.build)] if source.resolve() in known else ["--", *torch_flags()]
        done = subprocess.run(["clang-tidy", "--quiet", source, *flags], capture_output=True, text=True)
        if done.returncode:
            print(done.stdout + done.stderr, flush=True)
        return done.returncode == 0

    # Those that include torch take longest, so they go first.
    sources = sorted(args.sources, key=lambda source: source.resolve() in known)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        clean = list(pool.map(tidy, sources))
    print(f"clang-tidy: {sum(clean)} of {len(clean)} files are clean")
    return 0 if all(clean) else 1


if __name__ == "__main__":
    sys.exit(main())
