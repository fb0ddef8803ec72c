// For clang-tidy: the stores with a cache hint, which Clang's CUDA headers lack.
#pragma once

template <typename Value>
__device__ void __stcg(Value* address, Value value);

template <typename Value>
__device__ void __stcs(Value* address, Value value);

template <typename Value>
__device__ void __stwb(Value* address, Value value);
