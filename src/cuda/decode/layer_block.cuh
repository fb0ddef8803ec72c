// What one block of the layer's decode kernel does for a token.
//
// A cluster takes the value heads of one q/k head. While the state is on its way, each thread
// convolves at most one channel, keeps its history, and sends the result to the blocks that need
// it. After the step, each warp sends its sum of squares for the norm.
#pragma once

#include <cstdint>

#include "cuda/decode/direct_step.cuh"
#include "cuda/ops/convolution.cuh"
#include "cuda/ops/gated_norm.cuh"
#include "cuda/ptx/cluster_memory.cuh"

namespace deltarule::detail::gpu::direct {

inline constexpr int kMostThreads = kDirectThreadsPerColumn * kWidestColumns;

// Every block hears from every other twice for each token, so none runs a whole token ahead, and
// none leaves while another still writes to it.
struct alignas(16) Mailbox {
  static constexpr int kDecay = 3;
  static constexpr int kErase = 4;

  float inputs[5][kDirectKeys];  // q, k, the block's columns of v, and the gates that have channels
  float squares[2][kLargestCluster * kMostThreads / 32];  // of each warp; tokens take turns
  ptx::Mbarrier convolved;
  ptx::Mbarrier squared;
};
static_assert(kWidestColumns <= kDirectKeys);

__device__ __forceinline__ Mailbox& mailbox() {
  __shared__ Mailbox own;
  return own;
}

// Makes the compiler work these out here, before the wait for the prior grid, and not where they
// are used.
template <typename... Pointers>
__device__ __forceinline__ void settle(Pointers*&... pointers) {
  const auto one = [](auto*& pointer) {
    asm volatile("" : "+l"(pointer));
    __builtin_assume(__isGlobal(pointer));
  };
  (one(pointers), ...);
}

// A thread's share of one token. Of gates with channels, thread t has channel t.
template <typename Item>
struct LayerToken {
  Item input, g, beta, w, norm_gate;
};

// What stays the same from token to token.
template <typename Item>
struct LayerParameters {
  Item a_log, dt_bias, norm_weight;
};

// kChannelGates is false only if neither g nor beta has channels.
template <typename Tile, bool kChannelGates>
class LayerBlock {
 public:
  __device__ __forceinline__ LayerBlock(const Problem& problem, const DirectLayerPlan& plan)
      : problem_(problem), plan_(plan), rank_(ptx::cluster_rank()), share(find_share()) {
    // The first threads take the block's columns, and the next ones its part of q and k.
    const int columns = plan.direct.columns;
    const int key = rank_ * plan.key_channels + thread_index() - columns;
    if (thread_index() < columns) {
      channel_ = {InputChannel::kValue, share.head.value, share.strip * columns + thread_index()};
      convolves_ = channel_.within < problem.value_dim;
    } else {
      const int part = key < problem.key_dim ? InputChannel::kQuery : InputChannel::kKey;
      channel_ = {part, share.head.key, key - part * problem.key_dim};
      convolves_ = thread_index() < columns + plan.key_channels && key < 2 * problem.key_dim;
    }
  }

  [[nodiscard]] __device__ __forceinline__ FilterRows filter_rows() const {
    FilterRows rows(convolution(), channel_.number(problem_));
    settle(rows.weights.data, rows.bias.data);
    return rows;
  }
  [[nodiscard]] __device__ __forceinline__ RawFilter load_filter(const FilterRows& rows) const {
    return {convolution(), rows, convolves_};
  }
  [[nodiscard]] __device__ __forceinline__ Row history_row(const ChannelView& view,
                                                           int64_t offset) const {
    Row row = taps_of(view, offset, channel_.number(problem_));
    settle(row.data);
    return row;
  }
  [[nodiscard]] __device__ __forceinline__ RawTaps load_history(const ChannelView& view,
                                                                const Row& row, bool exists) const {
    return {view, row, convolves_ && exists};
  }
  __device__ __forceinline__ void keep_history(const ChannelView& view, int64_t offset,
                                               const Taps& history) const {
    if (convolves_) {
      store_history(view, offset, channel_.number(problem_), history);
    }
  }

  [[nodiscard]] __device__ __forceinline__ LayerToken<Row> rows_at(const TokenPlace& place) const {
    const auto gate_row = [&](const TokenView& view) {
      return place.of(problem_, view, view.per_channel ? gate_channel() : 0);
    };
    const TokenView& view = channel_.view(problem_);
    LayerToken<Row> rows{
        row_at(view.data, problem_.q.dtype, channel_.offset(view, place.batch, place.row)),
        gate_row(problem_.g), gate_row(problem_.beta),
        kChannelGates ? place.of(problem_, problem_.w, channel_.within) : Row{},
        place.of(problem_, problem_.serving.norm.gate, share.column + Tile::key_lane())};
    settle(rows.input.data, rows.g.data, rows.beta.data, rows.norm_gate.data);
    return rows;
  }
  __device__ __forceinline__ void advance(LayerToken<Row>& rows) const {
    rows = {rows.input.from(channel_.view(problem_).token_stride),
            rows.g.from(problem_.g.token_stride), rows.beta.from(problem_.beta.token_stride),
            rows.w.from(problem_.w.token_stride),
            rows.norm_gate.from(problem_.serving.norm.gate.token_stride)};
  }
  [[nodiscard]] __device__ __forceinline__ LayerToken<RawScalar> load(const LayerToken<Row>& rows,
                                                                      bool exists = true) const {
    return {RawScalar(rows.input, exists && convolves_), RawScalar(rows.g, exists),
            RawScalar(rows.beta, exists), RawScalar(rows.w, exists && gates_value()),
            RawScalar(rows.norm_gate, exists && has_output())};
  }

  [[nodiscard]] __device__ __forceinline__ LayerParameters<Row> parameter_rows() const {
    const TokenPlace head{0, 0, share.head};
    const ChannelView& weight = problem_.serving.norm.weight;
    LayerParameters<Row> rows{
        head.of(problem_, problem_.a_log),
        head.of(problem_, problem_.dt_bias).from(gate_channel() * problem_.dt_bias.channel_stride),
        row_at(weight.data, weight.dtype, share.column + Tile::key_lane())};
    settle(rows.a_log.data, rows.dt_bias.data, rows.norm_weight.data);
    return rows;
  }
  [[nodiscard]] __device__ __forceinline__ LayerParameters<RawScalar> load(
      const LayerParameters<Row>& rows) const {
    return {RawScalar(rows.a_log), RawScalar(rows.dt_bias),
            RawScalar(rows.norm_weight, has_output())};
  }

  // Once for each token, before run_token().
  __device__ __forceinline__ void expect_messages() const {
    if (thread_index() == thread_count() - 1) {
      const int columns = plan_.direct.columns;
      const int own_columns = min(columns, problem_.value_dim - share.strip * columns);
      const int key_rows = 2 + (kChannelGates ? 2 : 0);
      mailbox().convolved.expect_bytes(sizeof(float) * (key_rows * problem_.key_dim + own_columns));
      mailbox().convolved.arrive();
      mailbox().squared.expect_bytes(sizeof(float) * plan_.cluster_blocks * warp_count());
      mailbox().squared.arrive();
    }
  }

  // Runs token number `token`, which joins `inputs`, and returns the thread's output. While
  // messages travel, it calls before_step() and after_step().
  template <typename Before, typename After>
  __device__ __forceinline__ float run_token(Tile& tile, const LayerToken<RawScalar>& raw,
                                             const LayerParameters<RawScalar>& parameters,
                                             int token, const Filter& filter, Taps& inputs,
                                             const Before& before_step,
                                             const After& after_step) const {
    const GatedNorm& norm = problem_.serving.norm;
    inputs.push(raw.input.value());
    const float convolved = filter.apply(inputs, convolution().weight.columns);
    send_input(gates_value() ? convolved * raw.w.value() : convolved);
    const float g = log_decay(problem_, raw.g.value(), gate_rate(parameters.a_log.value()),
                              parameters.dt_bias.value());
    const float decay = problem_.g.present() ? ptx::exp2(kLog2E * g) : 1.0F;
    const float beta = problem_.beta.present() ? erase_gate(problem_, raw.beta.value()) : 1.0F;
    if (kChannelGates && thread_index() < problem_.key_dim) {
      send(rank_, mailbox().inputs[Mailbox::kDecay][thread_index()], decay);
      send(rank_, mailbox().inputs[Mailbox::kErase][thread_index()], beta);
    }
    before_step();
    const float output =
        plan_.direct.scale * take_step(tile, problem_, receive_token(token, decay, beta), [] {});
    send_squares(sum_of_outputs(has_output() ? output * output : 0.0F), token);
    after_step();
    const float gate = weighted_gate(norm, raw.norm_gate.value(), parameters.norm_weight.value());
    const float factor = inverse_rms(problem_, receive_squares(token));
    return norm.present() ? output * factor * gate : output;
  }

 private:
  [[nodiscard]] __device__ __forceinline__ const Convolution& convolution() const {
    return problem_.serving.convolution;
  }

  [[nodiscard]] __device__ __forceinline__ CellShare<Tile> find_share() const {
    const int key_head = ptx::cluster_in_row();
    const int sibling = rank_ / plan_.direct.strips;
    return {problem_,
            {sibling_head(problem_.q, key_head, sibling), key_head},
            rank_ - sibling * plan_.direct.strips,
            plan_.direct.columns};
  }

  [[nodiscard]] __device__ __forceinline__ int gate_channel() const {
    return kChannelGates ? min(thread_index(), problem_.key_dim - 1) : 0;
  }
  [[nodiscard]] __device__ __forceinline__ bool gates_value() const {
    return kChannelGates && problem_.w.present() && convolves_ &&
           channel_.part == InputChannel::kValue;
  }
  [[nodiscard]] __device__ __forceinline__ bool has_output() const {
    return Tile::key_lane() < min(4, share.columns);
  }
  // The first lanes get the sum over the warp. Only four of the key lanes have anything to add.
  __device__ __forceinline__ static float sum_of_outputs(float value) {
    return Tile::kKeyRows ? warp_sum(value)
                          : __shfl_sync(kFullWarp, sum_lanes<16, 16>(quad_sum(value)), 0);
  }

  __device__ __forceinline__ static void send(int rank, const float& place, float value) {
    ptx::RemoteBlock(rank).store(ptx::shared_address(&place), value, mailbox().convolved);
  }

  __device__ __forceinline__ void send_input(float value) const {
    const bool is_own = channel_.part == InputChannel::kValue;
    const float& place = mailbox().inputs[channel_.part][is_own ? thread_index() : channel_.within];
    const int last = is_own ? rank_ : plan_.cluster_blocks - 1;
#pragma unroll 1
    for (int rank = is_own ? rank_ : 0; convolves_ && rank <= last; ++rank) {
      send(rank, place, value);
    }
  }

  // `decay` and `beta` are the head's, unless they have channels.
  [[nodiscard]] __device__ __forceinline__ LaneToken<kChannelGates> receive_token(
      int token, float decay, float beta) const {
    const auto read = [](int part, int first, bool exists) {
      return exists ? load_four(&mailbox().inputs[part][first]) : Four{};
    };
    const bool channel_erase = kChannelGates && problem_.beta.per_channel;
    LaneToken<kChannelGates> lane;
    lane.beta = channel_erase ? 1.0F : beta;
    mailbox().convolved.wait(token);
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const auto keys = [&](int part) {
        return read(part, Tile::first_key(quad), quad * kQuadStride < share.keys);
      };
      lane.query[quad] = keys(InputChannel::kQuery);
      lane.erase[quad] = lane.key[quad] = keys(InputChannel::kKey);
      lane.decay[quad] = kChannelGates ? keys(Mailbox::kDecay) : Four{{decay, decay, decay, decay}};
      if (channel_erase) {
        const Four gates = keys(Mailbox::kErase);
        lane.erase[quad] = four_of([&](int at) { return gates.at[at] * lane.key[quad].at[at]; });
      }
    }
    const Four values = read(InputChannel::kValue, Tile::column_in_block(), share.columns > 0);
    lane.value = four_of([&](int at) { return lane.beta * values.at[at]; });
    return lane;
  }

  __device__ __forceinline__ void send_squares(float squares, int token) const {
    if (lane_index() < plan_.cluster_blocks) {
      const float* place = &mailbox().squares[token % 2][rank_ * warp_count() + warp_index()];
      ptx::RemoteBlock(lane_index()).store(ptx::shared_address(place), squares, mailbox().squared);
    }
  }

  // Over the block's own head.
  [[nodiscard]] __device__ __forceinline__ float receive_squares(int token) const {
    const float* parts = &mailbox().squares[token % 2][(rank_ - share.strip) * warp_count()];
    mailbox().squared.wait(token);
    float squares = 0.0F;
#pragma unroll 4
    for (int part = 0; part < plan_.direct.strips * warp_count(); part += 4) {
      const Four four = load_four(parts + part);
      squares += (four.at[0] + four.at[1]) + (four.at[2] + four.at[3]);
    }
    return squares;
  }

  const Problem& problem_;
  const DirectLayerPlan& plan_;
  int rank_;
  InputChannel channel_;
  bool convolves_;

 public:
  const CellShare<Tile> share;
};

}  // namespace deltarule::detail::gpu::direct
