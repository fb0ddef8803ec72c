#!/bin/bash
# Installs the engines' published wheels in build/engines, and runs the proof. See docs/engines.md.
set -euo pipefail
python=${PYTHON:-python3}
site=build/engines/site

requirements=(-r tests/engines/requirements.txt)
if "$python" -c "import sys, torch; sys.exit(not torch.cuda.is_available())"; then
  requirements+=(-r tests/engines/requirements-gpu.txt)
fi
wanted=$(cat tests/engines/requirements*.txt; echo "${requirements[@]}")
if [[ ! -e $site/installed || $(<"$site/installed") != "$wanted" ]]; then
  echo "==> Installing the engines (a large download)"
  rm -rf "$site"
  # Their own pins contradict each other, and would replace the PyTorch that the project tests with.
  "$python" -m pip install --quiet --no-compile --no-deps --target "$site" "${requirements[@]}"
  echo "$wanted" >"$site/installed"
fi
PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}$PWD/$site exec "$python" -m tests.engines "$@"
