#!/bin/bash
# Installs the engines' published wheels in build/engines, and runs the proof. See docs/engines.md.
set -euo pipefail
venv=build/engines/venv
install=("$venv/bin/python" -m pip install --quiet --no-compile)

if ! cmp --silent "$venv/installed" <(cat tests/engines/requirements*.txt); then
  echo "==> Installing the engines (a large download)"
  "${PYTHON:-python3}" -m venv --clear "$venv"
  "${install[@]}" -r tests/engines/requirements-base.txt
  "${install[@]}" --no-deps -r tests/engines/requirements.txt
  if nvidia-smi -L >/dev/null 2>&1; then
    "${install[@]}" -r tests/engines/requirements-gpu.txt
  fi
  cat tests/engines/requirements*.txt >"$venv/installed"
fi
PATH=$PWD/$venv/bin:$PATH exec python -m tests.engines "$@"
