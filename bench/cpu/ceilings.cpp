#include "ceilings.hpp"

#include <cstdint>

namespace deltarule::bench {
namespace {

constexpr int kSums = 12;  // more than latency times units, and few enough for 16 registers
constexpr int kRounds = 100000;

using Four = float __attribute__((vector_size(16)));
using Eight = float __attribute__((vector_size(32)));
using Sixteen = float __attribute__((vector_size(64)));

#ifdef __x86_64__
template <typename Body>
__attribute__((target("avx512f"), flatten)) void with_avx512(Body body) {
  body.template operator()<Sixteen>();
}

template <typename Body>
__attribute__((target("avx2,fma"), flatten)) void with_avx2(Body body) {
  body.template operator()<Eight>();
}
#endif

// Calls body<Vector>() in a function that is compiled for such vectors.
template <typename Body>
void with_vectors([[maybe_unused]] int32_t isa, Body body) {
#ifdef __x86_64__
  const auto chosen = [isa](deltarule_isa set) {
    return (isa == set || isa == DELTARULE_ISA_BEST) &&
           deltarule_supports(DELTARULE_CPU, 0, set) != 0;
  };
  if (chosen(DELTARULE_ISA_AVX512)) {
    return with_avx512(body);
  }
  if (chosen(DELTARULE_ISA_AVX2)) {
    return with_avx2(body);
  }
#endif
  body.template operator()<Four>();
}

}  // namespace

double multiply_add_burst(const deltarule_context& context) {
  double operations = 0;
#pragma omp parallel num_threads(context.threads) reduction(+ : operations)
  with_vectors(context.isa, [&]<typename Vector>() {
    volatile float opaque = 0.5F;
    const Vector factor = Vector{} + opaque;
    Vector sums[kSums];
#pragma GCC unroll 16
    for (Vector& sum : sums) {
      sum = Vector{} + opaque;
    }
    for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 16
      for (Vector& sum : sums) {
        sum = sum * factor + factor;
      }
    }
#pragma GCC unroll 16
    for (const Vector& sum : sums) {
      opaque = sum[0];
    }
    operations += 2.0 * kSums * kRounds * sizeof(Vector) / sizeof(float);
  });
  return operations;
}

void sweep_in_place(const deltarule_context& context, std::span<float> floats) {
#pragma omp parallel num_threads(context.threads)
  with_vectors(context.isa, [floats]<typename Vector>() {
    auto* vectors = reinterpret_cast<Vector*>(floats.data());
    const size_t count = floats.size_bytes() / sizeof(Vector);
#pragma omp for schedule(static) nowait
    for (size_t index = 0; index < count; ++index) {
      vectors[index] = -vectors[index];
    }
  });
}

}  // namespace deltarule::bench
