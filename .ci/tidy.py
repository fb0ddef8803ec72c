"""Runs clang-tidy on every C, C++ and CUDA source. Usage: tidy.py BUILD_DIRECTORY [SOURCE...]"""

import json
import os
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# Older versions cannot parse CUDA 13, and take three times as long over the system headers.
NEWEST = shutil.which("clang-tidy-22")
NVCC = shutil.which("nvcc")
CUDA_FLAGS = [
    "-xcuda",
    "--cuda-device-only",
    "--cuda-gpu-arch=sm_90a",
    "-Wno-unknown-cuda-version",
    "-std=c++20",
    "-include.ci/tidy_cuda.h",
]
# These misread asm statements, enum template arguments and `if constexpr`.
CUDA_CHECKS = "-bugprone-branch-clone,-google-readability-casting,-misc-unused-parameters"


def output(*command: str) -> str:
    return subprocess.check_output(command, text=True).strip()


def search_flags(words: list[str]) -> list[str]:
    """The definitions and include paths among a compiler's arguments."""
    pairs = zip(["", *words], words, strict=False)
    return [
        w for before, w in pairs if w.startswith(("-D", "-I", "-isystem")) or before == "-isystem"
    ]


def flags_of(source: Path, commands: dict[Path, list[str]]) -> list[str] | None:
    """None if what the source needs is not here."""
    words = commands.get(source.resolve())
    if source.suffix == ".cu":
        if not (words and NEWEST and NVCC):
            return None
        return [f"--cuda-path={Path(NVCC).resolve().parents[1]}", *CUDA_FLAGS, *search_flags(words)]
    if words:
        target = [word for word in words if word.startswith(("-m", "-std=", "-fopenmp"))]
        return [*target, *search_flags(words)]
    # These are built elsewhere: by the fuzzing preset, or against an installed package.
    library = commands[Path("src/api/forward.cpp").resolve()]
    has_cuda = "-DDELTARULE_WITH_CUDA=1" in library
    if source.parts[0] == "tests" and (has_cuda or not {"cuda", "makepad.c"} & set(source.parts)):
        standard = "-std=c11" if source.suffix == ".c" else "-std=c++20"
        return [standard, "-Itests/cpp", *search_flags(library)]
    return None


def passes(source: Path, flags: list[str]) -> bool:
    flags = [*flags, "-idirafter", output("g++", "-print-file-name=include")]  # for omp.h
    checks = [f"--checks={CUDA_CHECKS}"] if source.suffix == ".cu" else []
    command = [NEWEST or "clang-tidy", "--quiet", *checks, str(source), "--", *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        print(result.stdout + result.stderr, end="", flush=True)
    return result.returncode == 0


def main(build: str, *names: str) -> int:
    entries = json.loads(Path(build, "compile_commands.json").read_text())
    # A source that is compiled for several instruction sets is analysed once.
    commands = {Path(entry["file"]).resolve(): shlex.split(entry["command"]) for entry in entries}
    sources = map(Path, names or output("git", "ls-files", "*.c", "*.cpp", "*.cu").splitlines())
    flags = {source: flags_of(source, commands) for source in sources}
    if skipped := [str(source) for source in flags if flags[source] is None]:
        print("SKIPPED for want of nvcc, clang-tidy-22 or ggml:", *skipped)
    chosen = {source: words for source, words in flags.items() if words}
    with ThreadPoolExecutor(int(os.environ.get("JOBS", "2"))) as pool:
        return 0 if all(list(pool.map(passes, chosen, chosen.values()))) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
