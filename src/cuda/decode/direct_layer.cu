// The direct kernel with the whole layer around it.
//
// A cluster takes the value heads of one q/k head. While the state is on its way, each thread
// convolves at most one channel, keeps its history, and sends the result to the blocks that need
// it. After the step, each warp sends its sum of squares for the norm.
#include <cstdint>

#include "cuda/decode/backend.hpp"
#include "cuda/decode/direct_step.cuh"
#include "cuda/decode/snapshots.cuh"
#include "cuda/ops/convolution.cuh"
#include "cuda/ops/gated_norm.cuh"
#include "cuda/ptx/cluster_barrier.cuh"
#include "cuda/ptx/cluster_memory.cuh"
#include "cuda/runtime/launch.cuh"

namespace deltarule::detail::gpu {
namespace {

using namespace direct;

constexpr int kMostThreads = kDirectThreadsPerColumn * kWidestColumns;

// Every block hears from every other twice for each token, so none runs a whole token ahead, and
// none leaves while another still writes to it.
struct alignas(16) Mailbox {
  float inputs[3][kDirectKeys];                           // q, k and the block's columns of v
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

// One token's addresses. `gates` leaves out q, k and v.
struct LayerRows {
  TokenRows gates;
  Row input, norm_gate, norm_weight;
};

template <bool kChannelGates>
struct RawLayerToken {
  RawScalar input;
  RawToken<kChannelGates> gates;
  RawScalar norm_gate, norm_weight;
};

template <typename Tile>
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
  [[nodiscard]] __device__ __forceinline__ Row history_row(int64_t slot) const {
    const ChannelView& view = convolution().state;
    Row row = taps_of(view, view.offset(slot), channel_.number(problem_));
    settle(row.data);
    return row;
  }
  [[nodiscard]] __device__ __forceinline__ RawTaps load_history(const Row& row,
                                                                int64_t slot) const {
    return {convolution().state, row, convolves_ && slot >= 0};
  }
  __device__ __forceinline__ void keep_history(const ChannelView& view, int64_t offset,
                                               const Taps& history) const {
    if (convolves_) {
      store_history(view, offset, channel_.number(problem_), history);
    }
  }

  [[nodiscard]] __device__ __forceinline__ LayerRows rows_at(const TokenPlace& place) const {
    const GatedNorm& norm = problem_.serving.norm;
    const TokenView& view = channel_.view(problem_);
    const int column = share.column + Tile::key_lane();
    LayerRows rows{
        {problem_, place, Tile::first_key(0), share.column},
        row_at(view.data, problem_.q.dtype, channel_.offset(view, place.batch, place.row)),
        place.of(problem_, norm.gate, column),
        row_at(norm.weight.data, norm.weight.dtype, column)};
    rows.gates.query = rows.gates.key = rows.gates.value = {};
    settle(rows.input.data, rows.norm_gate.data, rows.norm_weight.data, rows.gates.g.data,
           rows.gates.beta.data, rows.gates.a_log.data, rows.gates.dt_bias.data);
    return rows;
  }

  template <bool kChannelGates>
  [[nodiscard]] __device__ __forceinline__ RawLayerToken<kChannelGates> load_token(
      const LayerRows& rows) const {
    return {RawScalar(rows.input, convolves_),
            {problem_, rows.gates, share.keys, share.columns},
            RawScalar(rows.norm_gate, has_output()),
            RawScalar(rows.norm_weight, has_output())};
  }

  // Once for each token, before run_token().
  __device__ __forceinline__ void expect_messages() const {
    if (thread_index() == thread_count() - 1) {
      const int columns = plan_.direct.columns;
      const int own_columns = min(columns, problem_.value_dim - share.strip * columns);
      mailbox().convolved.expect_bytes(sizeof(float) * (2 * problem_.key_dim + own_columns));
      mailbox().convolved.arrive();
      mailbox().squared.expect_bytes(sizeof(float) * plan_.cluster_blocks * warp_count());
      mailbox().squared.arrive();
    }
  }

  // Runs token number `token`, which joins `inputs`, and returns the thread's output. While
  // messages travel, it calls before_step() and after_step().
  template <bool kChannelGates, typename Before, typename After>
  __device__ __forceinline__ float run_token(Tile& tile, const RawLayerToken<kChannelGates>& raw,
                                             int token, const Filter& filter, Taps& inputs,
                                             const Before& before_step,
                                             const After& after_step) const {
    const GatedNorm& norm = problem_.serving.norm;
    inputs.push(raw.input.value());
    send_input(filter.apply(inputs, convolution().weight.columns));
    const LaneToken<kChannelGates> lane(problem_, raw.gates, [&] {
      before_step();
      return receive_inputs(token);
    });
    const float output = plan_.direct.scale * take_step(tile, problem_, lane, [] {});
    send_squares(sum_of_outputs(has_output() ? output * output : 0.0F), token);
    after_step();
    const float gate = weighted_gate(norm, raw.norm_gate.value(), raw.norm_weight.value());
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

  [[nodiscard]] __device__ __forceinline__ bool has_output() const {
    return Tile::key_lane() < min(4, share.columns);
  }
  // The first lanes get the sum over the warp. Only four of the key lanes have anything to add.
  __device__ __forceinline__ static float sum_of_outputs(float value) {
    return Tile::kKeyRows ? warp_sum(value)
                          : __shfl_sync(kFullWarp, sum_lanes<16, 16>(quad_sum(value)), 0);
  }

  __device__ __forceinline__ void send_input(float value) const {
    const bool is_own = channel_.part == InputChannel::kValue;
    const uint32_t place = ptx::shared_address(
        &mailbox().inputs[channel_.part][is_own ? thread_index() : channel_.within]);
    const int first = is_own ? rank_ : 0;
    const int last = is_own ? rank_ : plan_.cluster_blocks - 1;
#pragma unroll 1
    for (int rank = first; convolves_ && rank <= last; ++rank) {
      ptx::RemoteBlock(rank).store(place, value, mailbox().convolved);
    }
  }

  [[nodiscard]] __device__ __forceinline__ LaneInputs receive_inputs(int token) const {
    const auto read = [](int part, int first, bool exists) {
      return exists ? load_four(&mailbox().inputs[part][first]) : Four{};
    };
    mailbox().convolved.wait(token);
    LaneInputs inputs;
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const bool exists = quad * kQuadStride < share.keys;
      inputs.query[quad] = read(InputChannel::kQuery, Tile::first_key(quad), exists);
      inputs.key[quad] = read(InputChannel::kKey, Tile::first_key(quad), exists);
    }
    inputs.value = read(InputChannel::kValue, Tile::column_in_block(), share.columns > 0);
    return inputs;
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

// Any sequence, if it has at most `longest` tokens.
template <typename Tile>
__device__ __noinline__ void run_any_sequence(const Problem& problem, const DirectLayerPlan& plan,
                                              int64_t longest) {
  const LayerBlock<Tile> block(problem, plan);
  const CellShare<Tile>& share = block.share;
  const Sequence sequence = screen_in_block(problem, share.sequence);
  if (sequence.skipped && share.strip == 0) {
    skip_head(problem, sequence, share.sequence, share.head.value);
  }
  if (sequence.skipped || sequence.length > longest) {
    return;
  }
  const TileAddress<Tile> source = share.in(problem, problem.initial_state, sequence.read_slot);
  Tile tile;
  begin_load(tile, source);
  const Filter filter = block.load_filter(block.filter_rows()).values();
  Taps inputs =
      block.load_history(block.history_row(sequence.read_slot), sequence.read_slot).values();
  finish_load(tile, source.dtype);
  OutputCursor<Tile> output(problem, place_of(sequence, 0, share.head), share.column);
  const auto keep_history = [&](int64_t after) {
    for_stored_histories(problem, sequence, share.sequence,
                         [&](int64_t token, const HistoryPlace& place) {
                           if (token == after) {
                             block.keep_history(*place.view, place.offset, inputs);
                           }
                         });
  };
  int checkpoint_entry = 0;
#pragma unroll 1
  for (int token = -1; token < static_cast<int>(sequence.length); ++token) {
    if (token >= 0) {
      const auto raw =
          block.template load_token<true>(block.rows_at(place_of(sequence, token, share.head)));
      block.expect_messages();
      output.write(problem, block.run_token(
                                tile, raw, token, filter, inputs, [] {}, [] {}));
      store_due_checkpoint(tile, problem, share.sequence, token + 1, share.head.value, share.column,
                           checkpoint_entry);
    }
    keep_history(token);
  }
  store_tile(tile, share.in(problem, problem.final_state, sequence.write_slot));
}

template <typename Tile, bool kChannelGates>
__device__ __forceinline__ void run_block(const Problem& problem, const DirectLayerPlan& plan,
                                          int64_t longest) {
  const int64_t index = sequence_of_block();
  if (index >= problem.sequences) {
    fill_unclaimed_share(problem);
    return;
  }
  // Prompts leave at once, before they fetch a state.
  if (longest < INT64_MAX && problem.screened[index].length > longest) {
    return;
  }
  // Every address is ready before the wait, for a plain decode in the slot that it seems to have.
  const int64_t likely = likely_slot(problem, index);
  if (thread_index() == thread_count() - 1) {
    mailbox().convolved.init(1);
    mailbox().squared.init(1);
  }
  ptx::arrive_at_opening();
  const LayerBlock<Tile> block(problem, plan);
  const CellShare<Tile>& share = block.share;
  share.prefetch(problem, plan.direct);
  const bool packed = problem.cu_seqlens.present();
  const auto row = static_cast<uint32_t>(index);
  const TokenPlace place{packed ? 0 : row, packed ? row : 0, share.head};
  const LayerRows rows = block.rows_at(place);
  const FilterRows filter_rows = block.filter_rows();
  const Row history_row = block.history_row(likely);
  TileAddress<Tile> source = share.in(problem, problem.initial_state, likely);
  settle(source.first);
  ptx::wait_for_opening();
  Sequence sequence = own_slots(problem, index);
  const bool may_be_plain = !problem.checkpoints.present() && (!packed || index < problem.tokens);
  wait_unless_beside_prefill(longest);
  ptx::allow_next_grid();
  if (!may_be_plain) {
    run_any_sequence<Tile>(problem, plan, longest);
    return;
  }

  RawTaps history = block.load_history(history_row, likely);
  const RawFilter filter = block.load_filter(filter_rows);
  const auto raw = block.template load_token<kChannelGates>(rows);
  Tile tile;
  begin_load(tile, source);
  if (plan.direct.has_indices) {
    if (__builtin_expect(!is_plain_decode(problem, index, packed, sequence), 0)) {
      run_any_sequence<Tile>(problem, plan, longest);
      return;
    }
    if (__builtin_expect(sequence.read_slot != likely, 0)) {
      history = block.load_history(block.history_row(sequence.read_slot), sequence.read_slot);
      begin_load(tile, share.in(problem, problem.initial_state, sequence.read_slot));
    }
  }
  block.expect_messages();
  Taps inputs = history.values();
  const auto finish_state = [&] { finish_load(tile, problem.initial_state.dtype); };
  const auto store_state = [&] {
    const ChannelView& histories = problem.serving.convolution.state;
    store_tile(tile, share.in(problem, problem.final_state, sequence.write_slot));
    if (sequence.write_slot >= 0) {
      block.keep_history(histories, histories.offset(sequence.write_slot), inputs);
    }
  };
  OutputCursor<Tile> output(problem, place, share.column);
  output.write(problem,
               block.run_token(tile, raw, 0, filter.values(), inputs, finish_state, store_state));
}

template <typename Tile, bool kChannelGates>
__global__ void __launch_bounds__(kMostThreads, 1)
    layer_kernel(const __grid_constant__ Problem problem,
                 const __grid_constant__ DirectLayerPlan plan, int64_t longest) {
  if constexpr (ptx::kHasClusters) {
    run_block<Tile, kChannelGates>(problem, plan, longest);
  }
}

template <typename Tile>
auto kernel_for(Variant variant) {
  return variant == Variant::kScalar ? layer_kernel<Tile, false> : layer_kernel<Tile, true>;
}

auto kernel_for(const Problem& problem, int32_t columns) {
  if (problem.state_layout == DELTARULE_STATE_VK) {  // its warps share nothing, so any number do
    return kernel_for<StateTile<kDirectKeys, kQuads, TileAccess::kValueRows>>(problem.variant);
  }
  return columns == kNarrowColumns
             ? kernel_for<BlockTile<TileAccess::kKeyRows, kNarrowColumns>>(problem.variant)
             : kernel_for<BlockTile<TileAccess::kKeyRows, kWideColumns>>(problem.variant);
}

}  // namespace

Status launch_direct_layer(const Problem& problem, const Queue& queue, int64_t longest) {
  const DirectLayerPlan plan = plan_direct_layer(problem, queue.chip);
  const Grid grid{
      .blocks = sequence_grid(problem, int64_t{problem.qk_heads} * plan.cluster_blocks, longest),
      .threads = static_cast<unsigned>(kDirectThreadsPerColumn * plan.direct.columns),
      .cluster_blocks = static_cast<unsigned>(plan.cluster_blocks),
      .overlaps_prior = true};
  return launch(kernel_for(problem, plan.direct.columns), grid, queue, problem, plan, longest);
}

}  // namespace deltarule::detail::gpu
