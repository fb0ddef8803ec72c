// The gradients for per-channel gates. Pairs of tokens in different blocks of 16 go through the
// tensor cores, with the blocks' decays applied to the sums between products, as in Horner's rule.
// Pairs within a block are taken in fp32, a channel to a thread.
//
// A gate's gradient is a running sum in which each pair of tokens enters twice, with opposite
// signs. Both entries use the same rounded operands, so they cancel to fp32's precision.
#include "cuda/backward/common/columns.cuh"
#include "cuda/backward/sm80/gradients.cuh"

namespace deltarule::detail::gpu::backward::sm80 {
namespace {

template <int kPlanes>
__device__ __forceinline__ float2 as_operands(float first, float second) {
  return sum_planes<kPlanes>([&](int /*plane*/) { return take_plane(first, second); });
}

template <int kPlanes>
class ChannelPolicy {
 public:
  using Size = Sizes<kPlanes, true>;

  __device__ __forceinline__ ChannelPolicy(const Work& work, const Position& at)
      : work_(work),
        at_(at),
        memory_(*reinterpret_cast<Memory*>(ptx::dynamic_shared())),
        transient_(ptx::dynamic_shared() + Size::kLastingBytes) {}

  __device__ __forceinline__ void start_loads() { raw_ = RawColumns(work_.problem, column()); }

  __device__ __forceinline__ void start_copies() const {
    fetch_bytes(&memory_.shared.gates, work_.plan.gates + record(),
                offsetof(TokenGates, log2_decay), whole_block());
  }

  __device__ __forceinline__ void finish_head(Products<Size>& sums) {
    share_sums(at_, sums, memory_.shared);
    share_matrices(sums);
    const DecayGate gate(work_.problem, at_.head, column().channel);
    const Column log_decay = raw_.template log_decays<kPlanes>(work_.problem, gate, column());
    const Tokens tokens = read_tokens(log_decay);
    share_operands(tokens);
    __syncthreads();  // dP, dA and the decayed operands are stored
    add_other_blocks(sums);
    __syncthreads();  // the products may take the operands' place
    share_products(sums);
    __syncthreads();  // the products are stored
    Column d_log_decay;
    take_as_later(tokens, d_log_decay);
    take_as_earlier(tokens, d_log_decay);
    __syncthreads();  // every block's total is stored
    write_decay_gate(gate, log_decay, d_log_decay);
    if (!work_.problem.beta.per_channel) {
      write_scalar_beta();
    }
  }

  __device__ __forceinline__ void finish_span() const {
    column().store(work_.plan.d_query, d_query_);
    column().store(work_.plan.d_key, d_key_);
  }

 private:
  static constexpr int kSpan = Size::kSpan;
  enum Kind : uint8_t { kKey, kQuery, kErase };

  struct Memory {
    SharedVectors shared;
    alignas(16) float decays[kChunkBlocks][kSpan];  // over each block
    float leaving[kChunkBlocks][kSpan];             // k . what its gradient owes to later chunks
    float totals[kChunkBlocks][kSpan];              // of the running log decay's gradient
    alignas(16) float2 own[kChunkBlocks][kBlock][kBlock];  // dP and dA on the diagonal blocks
    // And below those: triangles whose first row is the second block of tokens.
    alignas(16) std::byte attention[GradientShape::kCrossingBlocks][kPlanes * kBlockBytes];
    alignas(16) std::byte lower[GradientShape::kCrossingBlocks][kPlanes * kBlockBytes];
  };
  static_assert(sizeof(Memory) <= Size::kLastingBytes);

  struct Tokens {
    Column query, key, beta, erase, decay;  // after the norms; erase is b k
  };

  // The transient memory holds the decayed operands, [channel, token], and then the products.
  // Only the keys have a first block of tokens: the others' would lie over their neighbour's last.
  [[nodiscard]] __device__ __forceinline__ Tile<kPlanes> operands(Kind kind) const {
    return {transient_ + kind * (kChunk - kBlock) * sizeof(Bf16), GradientShape::kDecayedColumns};
  }
  [[nodiscard]] __device__ __forceinline__ float* products(Kind kind, int token) const {
    return reinterpret_cast<float*>(transient_) +
           (kind * kChunk + token) * GradientShape::kExchangePitch;
  }
  [[nodiscard]] __device__ __forceinline__ float& own_product(Kind kind, int token) const {
    return products(kind, own_block() * kBlock + token)[own_channel()];
  }

  [[nodiscard]] __device__ __forceinline__ int own_block() const { return at_.warp / 2; }
  static __device__ __forceinline__ int own_channel() { return thread_index() % kSpan; }
  [[nodiscard]] __device__ __forceinline__ ColumnPlace column() const {
    return {at_.place.chunk, own_block(), at_.head, at_.span * kSpan + own_channel(),
            work_.problem.key_dim};
  }
  [[nodiscard]] __device__ __forceinline__ int64_t record() const {
    return record_of(work_, at_.place.slot, at_.head);
  }
  [[nodiscard]] __device__ __forceinline__ float query_norm(int token) const {
    return memory_.shared.gates.query_norm[own_block() * kBlock + token];
  }
  [[nodiscard]] __device__ __forceinline__ float key_norm(int token) const {
    return memory_.shared.gates.key_norm[own_block() * kBlock + token];
  }

  [[nodiscard]] __device__ __forceinline__ Tokens read_tokens(const Column& log_decay) const {
    const Problem& problem = work_.problem;
    Tokens tokens{.query = raw_.query.template widen_keys<kPlanes>(problem.q.dtype),
                  .key = raw_.key.template widen_keys<kPlanes>(problem.k.dtype),
                  .beta = raw_.template betas<kPlanes>(
                      problem, memory_.shared.gates.beta + own_block() * kBlock),
                  .erase = {},
                  .decay = {}};
#pragma unroll
    for (int token = 0; token < kBlock; ++token) {
      tokens.query[token] *= query_norm(token);
      tokens.key[token] *= key_norm(token);
      // Negated, since dR S^T and dR U^T are minus the gradients that they stand for.
      tokens.erase[token] = -tokens.beta[token] * tokens.key[token];
      tokens.decay[token] = ptx::exp2(kLog2E * log_decay[token]);
    }
    return tokens;
  }

  __device__ __forceinline__ void share_matrices(const Products<Size>& sums) const {
#pragma unroll
    for (int index = 0; index < 2; ++index) {
      const int early = at_.half + 2 * index;
      if (early < at_.row) {
        Packed<kPlanes>{memory_.attention[0]}.store(at_.row - 1, early,
                                                    narrow<kPlanes>(sums.attention[index]));
        Packed<kPlanes>{memory_.lower[0]}.store(at_.row - 1, early,
                                                narrow<kPlanes>(sums.lower[index]));
      } else if (early == at_.row) {
#pragma unroll
        for (int element = 0; element < 8; ++element) {
          memory_.own[at_.row][own_row(element)][own_column(element)] =
              make_float2(sums.attention[index][element], sums.lower[index][element]);
        }
      }
    }
  }

  __device__ __forceinline__ void share_operands(const Tokens& tokens) const {
    Column query, erase, key;
    float before = 1;
    float after = 1;
#pragma unroll
    for (int token = 0; token < kBlock; ++token) {
      const int mirror = kBlock - 1 - token;
      before *= tokens.decay[token];
      query[token] = __fmul_rn(tokens.query[token], before);
      erase[token] = __fmul_rn(tokens.erase[token], before);
      key[mirror] = __fmul_rn(tokens.key[mirror], after);
      after *= tokens.decay[mirror];
    }
    if (own_block() > 0) {
      query.store(operands(kQuery), own_channel(), own_block());
      erase.store(operands(kErase), own_channel(), own_block());
    }
    key.store(operands(kKey), own_channel(), own_block());
    memory_.decays[own_block()][own_channel()] = before;
  }

  __device__ __forceinline__ void add_other_blocks(Products<Size>& sums) const {
    const Packed<kPlanes> attention{memory_.attention[0]};
    const Packed<kPlanes> lower{memory_.lower[0]};
    const int first = at_.half * Size::kWarpBlocks;
#pragma unroll
    for (int block = 0; block < Size::kWarpBlocks; ++block) {
      const Block key = widen(left(operands(kKey).block(first + block, at_.row).transposed()));
#pragma unroll
      for (const int element : {0, 1, 4, 5}) {
        const float sum = sum_lanes<4, 16>(key[element] * sums.key[block][element] +
                                           key[element + 2] * sums.key[block][element + 2]);
        if (own_row(0) == 0) {
          memory_.leaving[at_.row][(first + block) * kBlock + own_column(element)] = sum;
        }
      }
    }
#pragma unroll 1
    for (int early = 0; early < at_.row; ++early) {
      const Left<kPlanes> reads = attention.block(at_.row - 1, early);
      const Left<kPlanes> erases = lower.block(at_.row - 1, early);
#pragma unroll
      for (int block = 0; block < Size::kWarpBlocks; ++block) {
        const float* decays = memory_.decays[early] + (first + block) * kBlock;
        const Right<kPlanes> key = operands(kKey).block(first + block, early).transposed();
        // += dP K, and += dA K
        add_product<true>(sums.query[block] = scale_columns(sums.query[block], decays), reads, key);
        add_product<true>(sums.erase[block] = scale_columns(sums.erase[block], decays), erases,
                          key);
      }
    }
#pragma unroll 1
    for (int late = kChunkBlocks - 1; late > at_.row; --late) {
      const Left<kPlanes> reads = attention.block(late - 1, at_.row).transposed();
      const Left<kPlanes> erases = lower.block(late - 1, at_.row).transposed();
#pragma unroll
      for (int block = 0; block < Size::kWarpBlocks; ++block) {
        Block& sum = sums.key[block];
        sum = scale_columns(sum, memory_.decays[late] + (first + block) * kBlock);
        // += dP^T Q + dA^T E
        add_product<true>(sum, reads,
                          right(operands(kQuery).block(first + block, late).transposed()));
        add_product<true>(sum, erases,
                          right(operands(kErase).block(first + block, late).transposed()));
      }
    }
  }

  __device__ __forceinline__ void share_products(const Products<Size>& sums) const {
#pragma unroll
    for (int block = 0; block < Size::kWarpBlocks; ++block) {
#pragma unroll
      for (int element = 0; element < 8; element += 2) {
        const auto share = [&](Kind kind, const Block& sum) {
          float* row = products(kind, at_.row * kBlock + own_row(element));
          *reinterpret_cast<float2*>(row + (at_.half * Size::kWarpBlocks + block) * kBlock +
                                     own_column(element)) =
              make_float2(sum[element], sum[element + 1]);
        };
        share(kQuery, sums.query[block]);
        share(kErase, sums.erase[block]);
        share(kKey, sums.key[block]);
      }
    }
  }

  // Each token's gradients as the one that reads and erases.
  __device__ __forceinline__ void take_as_later(const Tokens& tokens, Column& d_log_decay) {
    const auto& own = memory_.own[own_block()];
    Column decayed_key = tokens.key;
    Column d_beta;
    float before = 1;
#pragma unroll
    for (int late = 0; late < kBlock; ++late) {
      before *= tokens.decay[late];
      float d_query = 0;
      float d_erase = 0;
#pragma unroll
      for (int early = 0; early < late; ++early) {
        decayed_key[early] *= tokens.decay[late];
        d_query += own[late][early].x * decayed_key[early];
        d_erase += own[late][early].y * decayed_key[early];
      }
      const float far_query = own_product(kQuery, late);
      const float far_erase = own_product(kErase, late);
      const float2 operand = as_operands<kPlanes>(__fmul_rn(tokens.query[late], before),
                                                  __fmul_rn(tokens.erase[late], before));
      d_log_decay[late] = operand.x * far_query + operand.y * far_erase +
                          tokens.query[late] * d_query + tokens.erase[late] * d_erase;
      const float own_attention = own[late][late].x;
      d_query += before * far_query + own_attention * tokens.key[late];
      d_erase += before * far_erase;
      d_query_[late] += d_query * query_norm(late);
      d_key_[late] +=
          (own_attention * tokens.query[late] - tokens.beta[late] * d_erase) * key_norm(late);
      d_beta[late] = -tokens.key[late] * d_erase;
    }
    if (work_.problem.beta.per_channel) {
#pragma unroll
      for (int token = 0; token < kBlock; ++token) {
        d_beta[token] *= beta_slope(work_.problem, tokens.beta[token]);
      }
      column().store(work_.plan.d_beta.view, d_beta);
    }
  }

  // And as the one that is written. Leaves `d_log_decay` summed from the block's end.
  __device__ __forceinline__ void take_as_earlier(const Tokens& tokens, Column& d_log_decay) {
    const auto& own = memory_.own[own_block()];
    Column near_key;
    float after = 1;
    float from_here = 0;
#pragma unroll
    for (int token = kBlock - 1; token >= 0; --token) {
      const float far_key = own_product(kKey, token);
      const float operand = as_operands<kPlanes>(__fmul_rn(tokens.key[token], after), 0).x;
      from_here += d_log_decay[token] - operand * far_key - tokens.key[token] * near_key[token];
      d_log_decay[token] = from_here;
      d_key_[token] += (after * far_key + near_key[token]) * key_norm(token);
      after *= tokens.decay[token];
#pragma unroll
      for (int early = 0; early < token; ++early) {
        near_key[early] = (near_key[early] + own[token][early].x * tokens.query[token] +
                           own[token][early].y * tokens.erase[token]) *
                          tokens.decay[token];
      }
    }
    memory_.totals[own_block()][own_channel()] = from_here;
  }

  __device__ __forceinline__ void write_decay_gate(const DecayGate& gate, const Column& log_decay,
                                                   Column& gradient) const {
    const Problem& problem = work_.problem;
    const Plan& plan = work_.plan;
    float across = memory_.shared.carried[own_channel()];
    float later = 0;
#pragma unroll
    for (int block = 0; block < kChunkBlocks; ++block) {
      across =
          across * memory_.decays[block][own_channel()] + memory_.leaving[block][own_channel()];
      later += block > own_block() ? memory_.totals[block][own_channel()] : 0.0F;
    }
    across += later;
    const ColumnPlace place = column();
    if (is_plain_gate(problem)) {
#pragma unroll
      for (int token = 0; token < kBlock; ++token) {
        gradient[token] = log_decay[token] < kNegligibleLogDecay ? 0.0F : gradient[token] + across;
      }
    } else {
      const Column raw = raw_.gate.template widen<kPlanes>(problem.g.dtype);
      float d_bias = 0;
      float d_rate = 0;
#pragma unroll
      for (int token = 0; token < kBlock; ++token) {
        const auto slopes = gate.slopes(problem, raw[token], log_decay[token]);
        const float d_log_decay = token < place.tokens.rows ? gradient[token] + across : 0.0F;
        d_bias += gradient[token] = d_log_decay * slopes.by_gate;
        d_rate += d_log_decay * slopes.by_a_log;
      }
      if (plan.parameter_parts != 0 && place.channel < problem.key_dim) {
        const int64_t part =
            (record() * kChunkBlocks + own_block()) * problem.key_dim + place.channel;
        plan.d_dt_bias[part] = d_bias;
        plan.d_a_log[part] = d_rate;
      }
    }
    place.store(plan.d_g.view, gradient);
  }

  __device__ __forceinline__ void write_scalar_beta() const {
    if (const int token = thread_index(); token < kChunk) {
      const float beta = memory_.shared.gates.beta[token];
      TokenWindow(work_.plan.d_beta.view, at_.place.chunk, at_.head, work_.plan.spans)
          .store(token, at_.span,
                 beta_gradient(work_.problem, beta * memory_.shared.written[token], beta));
    }
  }

  const Work& work_;
  const Position& at_;
  Memory& memory_;
  std::byte* transient_;
  RawColumns raw_;
  Column d_query_, d_key_;  // over the siblings so far
};

}  // namespace

Status launch_channel_gradients(const Work& work, const Queue& queue) {
  return with_planes(work.plan, [&]<int kPlanes>() {
    return launch_gradients<ChannelPolicy<kPlanes>>(work, queue);
  });
}

}  // namespace deltarule::detail::gpu::backward::sm80
