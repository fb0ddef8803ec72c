#!/bin/bash
# Installs the committed tree in each supported way, outside the checkout, and uses the result.
#
#   check.sh [STEP...]   steps: package subdirectory rust wheel sdist git cuda-12.8 cuda-12.9
#                        (all, if none is named)
#
# Each step runs without the GPU kernels. If nvcc is on the PATH, the first four run again with
# them. CUDA=OFF or CUDA=ON runs only that half. PYTHON names the interpreter.
#
# The cuda-* steps build the library with the oldest toolkits that CMake accepts, and link programs
# to it. They install the toolkits from conda-forge with micromamba, and need no GPU. CMAKE_ARGS is
# passed to those builds.
set -euo pipefail

checkout=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
git -c advice.detachedHead=false clone -q "$checkout" tree
unset PYTHONPATH
export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}

# consume BUILD_DIRECTORY LANGUAGE CMAKE_ARGUMENT
consume() {
  cmake --fresh -S tree/tests/release/consumer -B "$1" -DLANGUAGE="$2" "$3" \
    -DDELTARULE_CUDA="$cuda" -DCMAKE_BUILD_TYPE=Release
  cmake --build "$1"
  ctest --test-dir "$1" --output-on-failure --no-tests=error
}

# consume_by_pkg_config PREFIX
# shellcheck disable=SC2046
consume_by_pkg_config() {
  local libraries
  libraries=$(dirname "$(find "$1" -name libdeltarule.a)")
  local -x PKG_CONFIG_PATH=$libraries/pkgconfig
  cc tree/tests/release/consumer/main.c $(pkg-config --cflags --libs deltarule) -o with_shared
  LD_LIBRARY_PATH=$libraries ./with_shared
  rm "$libraries"/libdeltarule.so*
  cc tree/tests/release/consumer/main.c $(pkg-config --cflags --libs --static deltarule) -o with_static
  ./with_static
}

check_package() {
  cmake -S tree -B "library-$cuda" -DDELTARULE_CUDA="$cuda"
  cmake --build "library-$cuda"
  cmake --install "library-$cuda" --prefix "staging-$cuda"
  # The package must need neither its build tree nor the place where it was first installed.
  rm -r "library-$cuda"
  mv "staging-$cuda" "prefix-$cuda"
  for language in C CXX; do
    consume "found-$cuda-$language" $language -DCMAKE_PREFIX_PATH="$scratch/prefix-$cuda"
  done
  consume_by_pkg_config "$scratch/prefix-$cuda"
}

check_subdirectory() {
  for language in C CXX; do
    consume "nested-$cuda" $language -DDELTARULE_TREE="$scratch/tree"
  done
}

check_rust() {
  local -x CARGO_HOME=$scratch/cargo
  local features=
  [ "$cuda" = OFF ] || features=cuda
  cargo new --vcs none "crate-$cuda"
  cp tree/rust/deltarule/examples/generate.rs "crate-$cuda/src/main.rs"
  cd "crate-$cuda"
  cargo add deltarule --git "file://$scratch/tree" --features "$features"
  cargo run
}

fresh_environment() {
  "${PYTHON:-python3}" -m venv --clear environment
}

# install_and_run REQUIREMENT
install_and_run() {
  environment/bin/pip install -C cmake.define.DELTARULE_CUDA="$cuda" "$1"
  environment/bin/python -m deltarule
  test -f environment/lib/python3*/site-packages/deltarule/py.typed
  test -f environment/lib/python3*/site-packages/deltarule/_native.pyi
  test -f environment/lib/python3*/site-packages/deltarule-*.dist-info/licenses/LICENSE
}

check_wheel() {
  fresh_environment
  environment/bin/pip wheel -C cmake.define.DELTARULE_CUDA="$cuda" --no-deps -w "wheel-$cuda" ./tree
  install_and_run "wheel-$cuda"/*.whl
}

check_sdist() {
  fresh_environment
  environment/bin/pip install build
  environment/bin/python -m build --sdist -o "sdist-$cuda" tree
  install_and_run "sdist-$cuda"/*.tar.gz
}

check_git() {
  fresh_environment
  install_and_run "git+file://$scratch/tree"
}

# check_cuda VERSION
check_cuda() {
  micromamba create --yes --quiet --prefix "$scratch/cuda-$1" --override-channels -c conda-forge \
    "cuda-version=$1" cuda-nvcc-impl cuda-cudart-static
  [[ $("cuda-$1/bin/nvcc" --version) == *"release $1,"* ]]
  # shellcheck disable=SC2086
  cmake -S tree -B "library-$1" -DDELTARULE_CUDA=ON \
    -DCMAKE_CUDA_COMPILER="$scratch/cuda-$1/bin/nvcc" ${CMAKE_ARGS:-}
  cmake --build "library-$1"
  cmake --install "library-$1" --prefix "prefix-$1"
  consume "found-$1" C -DCMAKE_PREFIX_PATH="$scratch/prefix-$1"
  rm -r "cuda-$1" "library-$1"
}

# A function called in a condition would ignore `set -e`, so the log is shown by a trap.
run_step() {
  printf '%-13s GPU kernels %-3s ... ' "$1" "$cuda"
  (
    trap 'tail -n 40 "$scratch/log" >&3' ERR
    set -E
    "check_${1%-*}" "${1#*-}"
  ) 3>&2 >log 2>&1
  echo ok
}

steps=("$@")
[ $# -gt 0 ] || steps=(package subdirectory rust wheel sdist git cuda-12.8 cuda-12.9)
for step in "${steps[@]}"; do
  halves=OFF
  if [[ $step != sdist && $step != git ]] && command -v nvcc >/dev/null; then
    halves="OFF ON"
  fi
  halves=${CUDA:-$halves}
  if [[ $step == cuda-* ]]; then
    # These have no half without the kernels.
    [[ ${CUDA:-} != OFF ]] || continue
    halves=ON
  fi
  for cuda in $halves; do
    run_step "$step"
  done
done
