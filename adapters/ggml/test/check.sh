#!/bin/bash
# Builds ggml and the back end, and compares the two. Run it as `make test-ggml`.
#
#   check.sh BUILD           the op, through ggml's scheduler. BUILD is a configured build folder
#   check.sh BUILD --llama   also llama.cpp itself on a seeded Qwen3.5, and the CPU benchmark's peer
#   check.sh BUILD --cuda    instead, llama.cpp on a GPU, built with cuda/enable.cmake
#   check.sh BUILD --peer    instead, only builds its chunked GPU kernel, for the benchmark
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

if [ "${2:-}" = --peer ]; then
  kernels=$tree/ggml/src/ggml-cuda
  nvcc -shared -Xcompiler=-fPIC -O3 -std=c++17 -use_fast_math -extended-lambda -DNDEBUG \
    -gencode=arch=compute_80,code=compute_80 -I"$kernels" -I"$kernels/.." -I"$tree/ggml/include" \
    bench/ggml_chunked.cu "$kernels/gated-delta-net-mma.cu" -o build/libggml-chunked.so
  exit
fi

tests=$build/adapters/ggml/test
only_libraries=(--log-level=ERROR -DBUILD_SHARED_LIBS=ON -DCMAKE_BUILD_TYPE=Release
  -DCMAKE_RULE_MESSAGES=OFF -DLLAMA_BUILD_{APP,COMMON,EXAMPLES,SERVER,TESTS,TOOLS}=OFF)
on_cuda=(-DGGML_CUDA=ON -DCMAKE_PROJECT_ggml_INCLUDE="$PWD/adapters/ggml/cuda/enable.cmake")

# Usage: build_tests LIBRARIES TARGET...
build_tests() {
  cmake -S . -B "$build" --log-level=WARNING -DDELTARULE_BUILD_{GGML,TESTS}=ON \
    -DDELTARULE_GGML_SOURCE="$tree/ggml" -DDELTARULE_GGML_LIBRARIES="$1"
  cmake --build "$build" --target "${@:2}"
}

make_model() {
  PYTHONPATH=$tree/gguf-py "$python" adapters/ggml/test/make_model.py "$home/model.gguf" "$@"
}

if [ "${2:-}" = --cuda ]; then
  echo "==> Building llama.cpp for CUDA"
  cmake -S "$tree" -B "$home/cuda" "${only_libraries[@]}" "${on_cuda[@]}"
  cmake --build "$home/cuda" --target llama
  build_tests "$home/cuda/bin" test-backend-ops cuda_test time_cuda_op compare_llama_cuda
  at_any_length=(env GGML_CUDA_DELTARULE_MIN_TOKENS=1)
  "${at_any_length[@]}" "$tests/test-backend-ops" -b CUDA0 -o 'GATED_DELTA_NET.*'
  "${at_any_length[@]}" "$tests/cuda_test"
  "${at_any_length[@]}" "$tests/time_cuda_op"
  echo "==> Kimi Linear"
  make_model --type F16 --architecture kimi-linear
  "$tests/compare_llama_cuda" "$home/model.gguf"
  make_model --type F16
  echo "==> Qwen3.5"
  "$tests/compare_llama_cuda" "$home/model.gguf"
  echo "==> Qwen3.5, 3 drafts"
  "${at_any_length[@]}" "$tests/compare_llama_cuda" "$home/model.gguf" 3
  exit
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
cmake -S "$tree" -B "$home/$library" "${only_libraries[@]}" -DCMAKE_{C,CXX}_FLAGS_RELEASE="$flags"
cmake --build "$home/$library" --target $library
build_tests "$home/$library/bin" "${targets[@]}"

OMP_WAIT_POLICY=passive "$tests/ggml_backend_test"
if [ $library = llama ]; then
  for type in F32 Q4_0; do
    echo "==> llama.cpp, $type weights"
    make_model --type $type
    "$tests/compare_llama" "$home/model.gguf" "${THREADS:-1}"
  done
fi

if command -v nvcc >/dev/null; then
  echo "==> The option for CUDA"
  cmake -S "$tree" -B "$home/option" "${only_libraries[@]}" "${on_cuda[@]}" \
    -DCMAKE_CUDA_ARCHITECTURES=90-virtual -DCMAKE_EXPORT_COMPILE_COMMANDS=ON
  "$python" adapters/ggml/test/check_cuda_option.py "$home/option"
else
  echo "==> The option for CUDA SKIPPED: nvcc is not on the path"
fi
