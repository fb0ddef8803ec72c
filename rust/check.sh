#!/bin/bash
# Lints and tests the crates against the library of a configured CMake build, so that cargo need not
# compile it again. Usage: check.sh BUILD_DIRECTORY
set -euo pipefail
build=$(realpath "$1")
cd "$(dirname "$0")"

targets=(deltarule deltarule_static)
features=()
if grep -q cudart "$build/deltarule.pc"; then
  targets+=(deltarule_makepad)
  features=(--features cuda)
fi
cmake --build "$build" --target "${targets[@]}"
cmake --install "$build" --prefix "$build/prefix" >/dev/null
DELTARULE_LIB_DIR=$(dirname "$(find "$build/prefix" -name libdeltarule.a)")
export DELTARULE_LIB_DIR CARGO_TARGET_DIR=$build/rust

cargo fmt --check
cargo clippy --quiet --all-targets "${features[@]}" -- -D warnings
cargo test "${features[@]}"
