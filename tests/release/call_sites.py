"""Checks the table of the originals' calls against their published wheels, which it only reads.

    call_sites.py [--wheels DIRECTORY] [--write]

The table lists each call that vLLM, SGLang and flash-linear-attention make to their own delta-rule
functions, and each such function's parameters. test_call_sites.py binds them to the drop-ins.
To follow a new release, change its version in PACKAGES and pass --write.
"""

from __future__ import annotations

import argparse
import ast
import difflib
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

TABLE = Path(__file__).parents[1] / "python/compat/call_sites.txt"
OPERATOR = re.compile(
    r"(chunk|fused_chunk|fused_recurrent|fused_sigmoid_gating)"
    r"_(gated_delta_rule|delta_rule|kda|gdn2?)"
    r"(_with_fused_gate|_update|_packed_decode|_fwd)?"
)


@dataclass(frozen=True)
class Package:
    requirements: tuple[str, ...]
    kernels: str  # a pattern for the modules that hold the original functions


PACKAGES = {
    "fla": Package(
        ("fla_core==0.6.2", "flash_linear_attention==0.6.2"),
        r"fla\.ops\.(gated_delta_rule|delta_rule|kda|gdn2)\b",
    ),
    "sglang": Package(
        ("sglang==1.0.1",),
        r"sglang\.kernels\.ops\.attention\.(fla|linear\.fused_sigmoid_gating_recurrent)\b",
    ),
    "vllm": Package(
        ("vllm==0.36.0",),
        r"vllm\.(third_party\.flash_linear_attention|models\..*\.third_party\.kda)\b",
    ),
}


def wheel_of(requirement: str, directory: Path) -> Path:
    pattern = requirement.replace("==", "-") + "-*.whl"
    if not any(directory.glob(pattern)):
        platforms = [f"--platform=manylinux_2_{minor}_x86_64" for minor in (28, 34)]
        download = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
        options = ["--quiet", "--python-version=3.12", *platforms, f"--dest={directory}"]
        subprocess.run([*download, *options, requirement], check=True)
    return next(directory.glob(pattern))


def modules_of(wheel: Path) -> Iterator[tuple[str, ast.Module]]:
    with zipfile.ZipFile(wheel) as archive:
        for path in archive.namelist():
            if path.endswith(".py") and OPERATOR.search(source := archive.read(path).decode()):
                yield path.removesuffix(".py").replace("/", "."), ast.parse(source)


def unpacked_keywords(tree: ast.Module, mapping: ast.expr) -> list[str]:
    """For `**mapping`: the keys of every dict that the module assigns to it."""
    keys = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == ast.unparse(mapping):
            for value in ast.walk(node.value):
                if isinstance(value, ast.Dict):
                    keys += [ast.literal_eval(key) for key in value.keys if key is not None]
    return keys


def calls_in(tree: ast.Module, kernels: str) -> Iterator[tuple[str, list[str]]]:
    """Each call's function and arguments, with `_` for a positional one."""
    originals = {
        alias.asname or alias.name: alias.name
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and re.match(kernels, node.module or "")
        for alias in node.names
        if OPERATOR.fullmatch(alias.name)
    }
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and (function := originals.get(ast.unparse(node.func))):
            keywords = set()
            for word in node.keywords:
                keywords.update([word.arg] if word.arg else unpacked_keywords(tree, word.value))
            yield function, ["_"] * len(node.args) + sorted(keywords)


def facts_of(package: Package, directory: Path) -> list[str]:
    calls, definitions = set(), set()
    for requirement in package.requirements:
        for module, tree in modules_of(wheel_of(requirement, directory)):
            if re.match(package.kernels, module):
                for node in tree.body:
                    if isinstance(node, ast.FunctionDef) and OPERATOR.fullmatch(node.name):
                        words = (word.arg for word in node.args.args + node.args.kwonlyargs)
                        definitions.add((node.name, module, *words))
            else:
                calls |= {(name, module, *words) for name, words in calls_in(tree, package.kernels)}
    # The `_fwd` functions are the others' inner halves, and so are many of their parameters.
    called = {name for name, *_ in calls}
    return [" ".join(["call", *call]) for call in sorted(calls)] + [
        " ".join(["def", *definition])
        for definition in sorted(definitions)
        if definition[0] in called and not definition[0].endswith("_fwd")
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheels", type=Path, help="where the wheels are, or are to be kept")
    parser.add_argument("--write", action="store_true", help="rewrite the table")
    arguments = parser.parse_args()
    lines = [
        "# Written by tests/release/call_sites.py: call or def, function, module, arguments.",
        *(f"# {' '.join(package.requirements)}" for package in PACKAGES.values()),
    ]
    with tempfile.TemporaryDirectory() as scratch:
        for package in PACKAGES.values():
            lines += facts_of(package, arguments.wheels or Path(scratch))
    if arguments.write:
        TABLE.write_text("\n".join(lines) + "\n")
    recorded = TABLE.read_text().splitlines()
    if recorded != lines:
        sys.exit("\n".join(difflib.unified_diff(recorded, lines, "recorded", "published", n=0)))
    print(f"{TABLE.name} agrees with the published packages")


if __name__ == "__main__":
    main()
