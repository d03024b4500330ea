"""Run clang-tidy in parallel, also on the sources that only Python compiles.

Most of a file's cost is in its headers, so the files of a folder are first checked as one text. Only if that
finds something are they checked apart, and only that verdict counts.
"""

import argparse
import importlib.util
import json
import os
import re
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CONFIG = Path(__file__).parents[1] / ".clang-tidy"
CUDA_PACKAGES = ("nvidia/cu13", "nvidia/nccl", "triton/backends/nvidia")


def torch_flags() -> list[str]:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        sys.exit("tidy.py: torch is not installed: run `make lint`")
    include = Path(spec.origin).parent / "include"
    system = [include, include / "torch/csrc/api/include", sysconfig.get_path("include")]
    # For the stand-in, as in tests/standin/run.
    system += [include.parents[1] / name / "include" for name in CUDA_PACKAGES]
    return ["-std=c++20", "-Isrc", "-DUSE_C10D_GLOO", *(f"-isystem{folder}" for folder in system)]


def cmake_flags(build: Path) -> dict[Path, list[str]]:
    flags = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        words = shlex.split(entry["command"])
        if "-Winvalid-pch" in words:  # GCC's precompiled header is of no use to clang.
            del words[words.index("-Winvalid-pch") : words.index("-include") + 2]
        wanted = [word for word in words[1 : words.index("-o")] if not word.startswith(("-O", "-DGTEST"))]
        flags[Path(entry["file"]).resolve()] = wanted
    return flags


def without_using(text: str, name: str) -> str:
    return re.sub(rf"^using [\w:]+::{name};$", "", text, flags=re.MULTILINE)


def must_stand_alone(source: Path) -> bool:
    """A neighbour's use of a name would hide that this file's using-declaration of it is unused."""
    text = re.sub(r'//.*|"(?:\\.|[^"\\\n])*"', "", source.read_text())
    names = re.findall(r"^using [\w:]+::(\w+);$", text, re.MULTILINE)
    return source.name == "main.cpp" or any(
        not re.search(rf"(?<![\w:.]){name}\b", without_using(text, name)) for name in names
    )


def findings(source: Path, flags: list[str]) -> str:
    command = ["clang-tidy", "--quiet", f"--config-file={CONFIG}", str(source), "--", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    return f"{done.stdout}{done.stderr}{source}: exit status {done.returncode}" if done.returncode else ""


def suspects(sources: list[Path], flags: list[str]) -> list[Path]:
    """Return those that are not shown to be clean by checking them together."""
    if len(sources) < 2:
        return sources
    # Pasted rather than included, because some checks look at the main file only.
    with tempfile.NamedTemporaryFile("w", suffix=".cpp") as merged:
        lines: list[Path] = []
        for number, source in enumerate(sources):
            text = source.read_text().replace("\nint main(", f"\nint main_{number}(") + "\n"
            merged.write(text)
            lines += [source] * text.count("\n")
        merged.flush()
        found = findings(Path(merged.name), [*flags, *{f"-iquote{source.parent}" for source in sources}])
    if not found:
        return []
    numbers = re.findall(rf"^{re.escape(merged.name)}:(\d+):\d+: error", found, re.MULTILINE)
    named = {lines[int(number) - 1] for number in numbers}
    if not named:
        return sources
    return [*sorted(named), *suspects([source for source in sources if source not in named], flags)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the folder that has compile_commands.json")
    parser.add_argument("--also", type=Path, help="another, for the sources that the first lacks")
    parser.add_argument("sources", type=Path, nargs="+")
    args = parser.parse_args()
    known = (cmake_flags(args.also) if args.also else {}) | cmake_flags(args.build)

    # A batch pays for torch's headers once, so the library's own sources are given one set of flags.
    library = [
        source
        for source, flags in known.items()
        if "-DUSE_C10D_GLOO" in flags and source.parents[1].name == "src"
    ]
    widest = max((known[source] for source in library), key=len, default=[])
    includes = sorted({flag for source in library for flag in known[source] if flag.startswith("-I")})
    known |= {source: [*widest, *includes] for source in library}

    def flags_of(source: Path) -> list[str]:
        return known.get(source.resolve()) or torch_flags()

    def count_faulty(batch: list[Path]) -> int:
        flags = flags_of(batch[0])
        faults = [found for source in suspects(batch, flags) if (found := findings(source, flags))]
        for found in faults:
            print(found, flush=True)
        return len(faults)

    def includes_torch(source: Path) -> bool:
        return "-DUSE_C10D_GLOO" in flags_of(source)

    batches = defaultdict(list)
    # Those that include torch take longest, so they go first, and together whatever their folder.
    for source in sorted(args.sources, key=lambda source: (not includes_torch(source), source)):
        alone = source.resolve() not in known or must_stand_alone(source)
        place = source if alone else None if includes_torch(source) else source.parent
        batches[(place, *flags_of(source))].append(source)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        faulty = sum(pool.map(count_faulty, batches.values()))
    print(f"clang-tidy: {len(args.sources) - faulty} of {len(args.sources)} files are clean")
    return 1 if faulty else 0


if __name__ == "__main__":
    sys.exit(main())
