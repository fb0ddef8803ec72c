"""Usage: check_cuda_option.py BUILD, a llama.cpp that was configured with cuda/enable.cmake.

Compiles only the two sources that the option touches, and checks that their symbols fit together.
"""

import json
import shlex
import subprocess
import sys
from pathlib import Path


def compiled_symbols(build: Path, name: str) -> dict[str, str]:
    """Each global symbol, and nm's letter for it."""
    entries = json.loads((build / "compile_commands.json").read_text())
    (entry,) = [entry for entry in entries if entry["file"].endswith(name)]
    words = shlex.split(entry["command"])
    result = build / "checked.o"
    words[words.index("-o") + 1] = str(result)
    subprocess.run(words, cwd=entry["directory"], check=True)
    lines = subprocess.check_output(["nm", "--extern-only", "-P", result], text=True).splitlines()
    return {line.split()[0]: line.split()[1] for line in lines}


def named(symbols: dict[str, str], part: str, letter: str) -> set[str]:
    return {symbol for symbol in symbols if part in symbol and symbols[symbol] == letter}


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    theirs = compiled_symbols(folder, "/ggml-cuda/gated_delta_net.cu")
    ours = compiled_symbols(folder, "/cuda/entry_points.cu")
    assert len(named(ours, "ggml_cuda_op_gated_delta_net", "T")) == 2
    assert not named(theirs, "ggml_cuda_op_gated_delta_net", "T")
    assert len(named(theirs, "own_gated_delta_net", "T")) == 2
    assert named(ours, "own_gated_delta_net", "U") == named(theirs, "own_gated_delta_net", "T")
    print("ggml's two entry points are ours, and fall back on its own")
