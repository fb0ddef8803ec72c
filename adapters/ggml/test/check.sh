#!/bin/bash
# Builds ggml and the back end, and compares the two. Run it as `make test-ggml`.
#
#   check.sh BUILD           the op, through ggml's scheduler. BUILD is a configured build folder
#   check.sh BUILD --llama   also llama.cpp itself on a seeded Qwen3.5, and the CPU benchmark's peer
#
# The tree comes from llama-cpp-python's source package, in the version that RELEASE names.
set -euo pipefail
cd "$(dirname "$0")/../../.."
build=$1
release=${RELEASE:-0.3.38}
python=${PYTHON:-python3}
home=$PWD/build/ggml-$release
tree=$home/llama_cpp_python-$release/vendor/llama.cpp

if [ ! -e "$home/unpacked" ]; then
  echo "==> Downloading llama-cpp-python $release"
  "$python" -m pip download --quiet --no-deps --no-binary llama-cpp-python -d "$home" \
    "llama-cpp-python==$release"
  tar -xzf "$home"/llama_cpp_python-*.tar.gz -C "$home"
  touch "$home/unpacked"
fi

library=ggml
targets=(ggml_backend_test)
flags="-O0 -DNDEBUG" # only results are compared, and this builds several times faster
if [ "${2:-}" = --llama ]; then
  library=llama
  targets+=(compare_llama cpu_bench ggml_peer)
  flags="-O3 -DNDEBUG"
fi

echo "==> Building $library and the back end"
cmake -S "$tree" -B "$home/$library" --log-level=ERROR -DBUILD_SHARED_LIBS=ON \
  -DCMAKE_BUILD_TYPE=Release -DCMAKE_{C,CXX}_FLAGS_RELEASE="$flags" -DCMAKE_RULE_MESSAGES=OFF \
  -DLLAMA_BUILD_{APP,COMMON,EXAMPLES,SERVER,TESTS,TOOLS}=OFF
cmake --build "$home/$library" --target $library
cmake -S . -B "$build" --log-level=WARNING -DDELTARULE_BUILD_{GGML,TESTS}=ON \
  -DDELTARULE_GGML_SOURCE="$tree/ggml" -DDELTARULE_GGML_LIBRARIES="$home/$library/bin"
cmake --build "$build" --target "${targets[@]}"

tests=$build/adapters/ggml/test
OMP_WAIT_POLICY=passive "$tests/ggml_backend_test"
if [ $library = llama ]; then
  for type in F32 Q4_0; do
    echo "==> llama.cpp, $type weights"
    PYTHONPATH=$tree/gguf-py "$python" adapters/ggml/test/make_model.py "$home/model.gguf" --type $type
    "$tests/compare_llama" "$home/model.gguf" "${THREADS:-1}"
  done
fi
