// A call of makepad's kernel, and what it should give.
#pragma once

#include <algorithm>

#include "drop_in_oracle.hpp"

namespace deltarule::test {

struct MakepadCase {
  int64_t sv = 128;
  int64_t tokens = 1;
  int64_t seqs = 2;
  int64_t rq3 = 1;
  int64_t kda = 0;
  int64_t h = 4;
  int64_t neqk1 = 2;
  // Each tensor's rows are padded, as slices of a projection are.
  int64_t sq1 = sv, sq2 = (neqk1 + 1) * sq1, sq3 = tokens * sq2;
  int64_t sv1 = sv, sv2 = (h + 2) * sv1, sv3 = tokens * sv2;
  int64_t sb1 = 1, sb2 = h + 1, sb3 = tokens * sb2;

  int64_t out_size = seqs * tokens * h * sv;
  Floats q = unit_rows(1, ((seqs - 1) / rq3 + 1) * sq3, sv);
  Floats k = unit_rows(2, ((seqs - 1) / rq3 + 1) * sq3, sv);
  Floats v = uniform(3, (seqs * sv3), -1, 1);
  Floats g = uniform(4, (seqs * sb3) * (kda != 0 ? sv : 1), -0.2F, 0);
  Floats beta = uniform(5, (seqs * sb3), 0, 1);
  Floats state = uniform(6, (seqs * h * sv * sv), -1, 1);
};

inline Floats transposed(const float* matrix, int64_t dim) {
  Floats result(dim * dim);
  for (int64_t index = 0; index < dim * dim; ++index) {
    result[index] = matrix[index % dim * dim + index / dim];
  }
  return result;
}

inline Head gather(const MakepadCase& c, int64_t seq, int64_t head) {
  Head dense(c.sv, c.sv);
  dense.state = transposed(&c.state[(seq * c.h + head) * c.sv * c.sv], c.sv);
  for (int64_t token = 0; token < c.tokens; ++token) {
    const int64_t key = seq / c.rq3 * c.sq3 + token * c.sq2 + head / (c.h / c.neqk1) * c.sq1;
    const int64_t gate = seq * c.sb3 + token * c.sb2 + head * c.sb1;
    append(dense.q, c.q, key, c.sv);
    append(dense.k, c.k, key, c.sv);
    append(dense.v, c.v, seq * c.sv3 + token * c.sv2 + head * c.sv1, c.sv);
    repeat(dense.erase, c.beta[gate], c.sv);
    if (c.kda != 0) {
      append(dense.g, c.g, gate * c.sv, c.sv);
    } else {
      repeat(dense.g, c.g[gate], c.sv);
    }
  }
  dense.write = dense.erase;
  return dense;
}

inline Floats expected_dst(const MakepadCase& c) {
  Floats dst(c.out_size);
  for (int64_t seq = 0; seq < c.seqs; ++seq) {
    for (int64_t head = 0; head < c.h; ++head) {
      Head dense = gather(c, seq, head);
      dense.run(1 / std::sqrt(c.sv));
      for (int64_t token = 0; token < c.tokens; ++token) {
        std::copy_n(&dense.out[token * c.sv], c.sv,
                    &dst[((seq * c.tokens + token) * c.h + head) * c.sv]);
      }
      append(dst, transposed(dense.state.data(), c.sv), 0, c.sv * c.sv);
    }
  }
  return dst;
}

struct MakepadCall {
  deltarule_device device;
  const MakepadCase& c;
  Buffer<float> q{device, c.q}, k{device, c.k}, v{device, c.v};
  Buffer<float> g{device, c.g}, beta{device, c.beta}, state{device, c.state};
  Buffer<float> dst{device, poison(c.out_size + std::ssize(c.state))};

  // Passes the arguments that both signatures have.
  template <typename Function>
  auto run(const Function& function) const {
    return function(q.data(), k.data(), v.data(), g.data(), beta.data(), state.data(), dst.data(),
                    c.sv, c.h, c.tokens, c.seqs, c.sq1, c.sq2, c.sq3, c.sv1, c.sv2, c.sv3, c.sb1,
                    c.sb2, c.sb3, c.neqk1, c.rq3, c.kda);
  }
};

}  // namespace deltarule::test
