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

  [[nodiscard]] __device__ __forceinline__ RawFilter load_filter() const {
    return {convolution(), channel_.number(problem_), convolves_};
  }
  [[nodiscard]] __device__ __forceinline__ RawTaps load_history(int64_t slot) const {
    return {convolution().state, convolution().state.offset(slot), channel_.number(problem_),
            convolves_ && slot >= 0};
  }
  __device__ __forceinline__ void keep_history(const ChannelView& view, int64_t offset,
                                               const Taps& history) const {
    if (convolves_) {
      store_history(view, offset, channel_.number(problem_), history);
    }
  }

  // One token's addresses.
  struct Rows {
    TokenRows gates;
    Row input, norm_gate, norm_weight;
  };

  [[nodiscard]] __device__ __forceinline__ Row input_row(const TokenPlace& place) const {
    const TokenView& view = channel_.view(problem_);
    return row_at(view.data, convolves_ ? problem_.q.dtype : 0,
                  channel_.offset(view, place.batch, place.row));
  }

  [[nodiscard]] __device__ __forceinline__ Rows rows_at(const TokenPlace& place) const {
    const GatedNorm& norm = problem_.serving.norm;
    const int column = share.column + Tile::key_lane();
    Rows rows{{problem_, place, Tile::first_key(0), share.column},
              input_row(place),
              place.of(problem_, norm.gate, column),
              row_at(norm.weight.data, norm.weight.dtype, column)};
    rows.gates.query = rows.gates.key = rows.gates.value = {};
    return rows;
  }

  // Runs token number `token` and returns the thread's output. Calls load_state() once its own
  // loads are on their way, convolve(input), finish_state() before the step and store_state()
  // after.
  template <bool kChannelGates, typename LoadState, typename Convolve, typename FinishState,
            typename StoreState>
  __device__ __forceinline__ float run_token(Tile& tile, const Rows& rows, int token,
                                             const LoadState& load_state, const Convolve& convolve,
                                             const FinishState& finish_state,
                                             const StoreState& store_state) const {
    const GatedNorm& norm = problem_.serving.norm;
    const bool has_output = Tile::key_lane() < 4 && Tile::key_lane() < share.columns;
    const RawScalar input(rows.input);
    const RawToken<kChannelGates> raw(problem_, rows.gates, share.keys, share.columns);
    const RawScalar gate(rows.norm_gate, has_output);
    const RawScalar weight(rows.norm_weight, has_output);
    load_state();
    expect_messages();
    send_input(convolve(input.value()));
    const float gated = weighted_gate(norm, gate.value(), weight.value());
    const LaneToken<kChannelGates> lane(problem_, raw, [&] { return receive_inputs(token); });
    finish_state();
    const float output = plan_.direct.scale * take_step(tile, problem_, lane, [] {});
    send_squares(warp_sum(has_output ? output * output : 0.0F), token);
    store_state();
    const float factor = inverse_rms(problem_, receive_squares(token));
    return norm.present() ? output * factor * gated : output;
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

  __device__ __forceinline__ void send_input(float value) const {
    const bool is_own = channel_.part == InputChannel::kValue;
    const uint32_t place = ptx::shared_address(
        &mailbox().inputs[channel_.part][is_own ? thread_index() : channel_.within]);
#pragma unroll
    for (int rank = 0; rank < kLargestCluster; ++rank) {
      if (convolves_ && (is_own ? rank == rank_ : rank < plan_.cluster_blocks)) {
        ptx::RemoteBlock(rank).store(place, value, mailbox().convolved);
      }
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
  const Filter filter = block.load_filter().values();
  Taps inputs = block.load_history(sequence.read_slot).values();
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
  const auto convolve = [&](float input) {
    inputs.push(input);
    return filter.apply(inputs, problem.serving.convolution.weight.columns);
  };
  int checkpoint_entry = 0;
#pragma unroll 1
  for (int token = -1; token < static_cast<int>(sequence.length); ++token) {
    if (token >= 0) {
      const auto rows = block.rows_at(place_of(sequence, token, share.head));
      output.write(problem, block.template run_token<true>(
                                tile, rows, token, [] {}, convolve, [] {}, [] {}));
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
  const LayerBlock<Tile> block(problem, plan);
  const CellShare<Tile>& share = block.share;
  share.prefetch(problem, plan.direct);
  if (thread_index() == 0) {
    mailbox().convolved.init(1);
    mailbox().squared.init(1);
  }
  ptx::open_cluster();

  const bool packed = problem.cu_seqlens.present();
  const auto row = static_cast<uint32_t>(index);
  const TokenPlace place{packed ? 0 : row, packed ? row : 0, share.head};
  const auto rows = block.rows_at(place);
  OutputCursor<Tile> output(problem, place, share.column);
  wait_unless_beside_prefill(longest);
  ptx::allow_next_grid();
  const RawFilter filter = block.load_filter();
  Sequence sequence = own_slots(problem, index);
  if (plan.direct.has_indices &&
      (problem.checkpoints.present() || !is_plain_decode(problem, index, packed, sequence))) {
    run_any_sequence<Tile>(problem, plan, longest);
    return;
  }

  const Convolution& convolution = problem.serving.convolution;
  const RawTaps history = block.load_history(sequence.read_slot);
  Tile tile;
  Taps inputs;
  const auto load_state = [&] {
    begin_load(tile, share.in(problem, problem.initial_state, sequence.read_slot));
  };
  const auto convolve = [&](float input) {
    inputs = history.values();
    inputs.push(input);
    return filter.values().apply(inputs, convolution.weight.columns);
  };
  const auto finish_state = [&] { finish_load(tile, problem.initial_state.dtype); };
  const auto store_state = [&] {
    store_tile(tile, share.in(problem, problem.final_state, sequence.write_slot));
    if (sequence.write_slot >= 0) {
      block.keep_history(convolution.state, convolution.state.offset(sequence.write_slot), inputs);
    }
  };
  output.write(problem, block.template run_token<kChannelGates>(tile, rows, 0, load_state, convolve,
                                                                finish_state, store_state));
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
