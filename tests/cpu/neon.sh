#!/bin/bash
# Cross-compiles the C++ tests for AArch64 and runs them under qemu-user. Arguments go to GoogleTest.
# On Debian it needs g++-aarch64-linux-gnu, qemu-user and libgtest-dev.
set -euo pipefail
cd "$(dirname "$0")/../.."
build=$PWD/build/neon
export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}

cross=(--log-level=WARNING -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64
  -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++)

cmake -S /usr/src/googletest -B "$build/gtest" "${cross[@]}" -DBUILD_GMOCK=OFF \
  -DCMAKE_INSTALL_PREFIX="$build/prefix" -DCMAKE_INSTALL_LIBDIR=lib -DCMAKE_INSTALL_MESSAGE=NEVER
cmake --build "$build/gtest" --target install

cmake -S . -B "$build/library" "${cross[@]}" -DCMAKE_CROSSCOMPILING_EMULATOR=qemu-aarch64 \
  -DGTest_DIR="$build/prefix/lib/cmake/GTest" -DDELTARULE_CUDA=OFF -DDELTARULE_BUILD_TESTS=ON \
  -DDELTARULE_WERROR=ON
cmake --build "$build/library" --target deltarule_tests

OMP_WAIT_POLICY=passive qemu-aarch64 -L /usr/aarch64-linux-gnu \
  "$build/library/tests/cpp/deltarule_tests" --gtest_brief=1 "$@"
