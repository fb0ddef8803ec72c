// Moves a scan block's chunks into stages of shared memory, and their outputs back out.
#pragma once

#include "cuda/prefill/two_pass/planes.cuh"
#include "cuda/prefill/two_pass/rows.cuh"
#include "cuda/prefill/two_pass/scan/sm80/resting_state.cuh"

namespace deltarule::detail::gpu::prefill::two_pass::sm80 {

static_assert(kProducerWarps * kBandRows == kChunk);

// Tokens [begin, end) of a block's sequence, and the number and record of their first chunk.
struct ChunkRun {
  int begin;
  int end;
  int first_chunk;
  const std::byte* records;

  [[nodiscard]] __device__ __forceinline__ int chunks() const {
    return ceil_div(end - begin, kChunk);
  }
};

// One chunk in shared memory. The outputs take the values' place.
template <typename Element>
struct Stage {
  std::byte* data;
  const StageLayout& layout;
  int keys;

  __device__ __forceinline__ Stage(const ScanShape& shape, int index, int key_count)
      : data(ptx::dynamic_shared() + index * shape.stage.bytes),
        layout(shape.stage),
        keys(key_count) {}

  [[nodiscard]] __device__ __forceinline__ ChunkRecord& record() const {
    return *reinterpret_cast<ChunkRecord*>(data);
  }
  [[nodiscard]] __device__ __forceinline__ const float* decays() const {
    return reinterpret_cast<const float*>(data + sizeof(ChunkRecord));
  }
  [[nodiscard]] __device__ __forceinline__ int record_bytes() const {
    return static_cast<int>(sizeof(ChunkRecord) + keys * sizeof(float));
  }
  [[nodiscard]] __device__ __forceinline__ Tile key_tile(int offset) const {
    return {data + offset, keys * static_cast<int>(sizeof(Element))};
  }
  [[nodiscard]] __device__ __forceinline__ Tile erasing_keys() const {
    return key_tile(layout.erasing_keys);
  }
  [[nodiscard]] __device__ __forceinline__ Tile queries() const { return key_tile(layout.queries); }
  [[nodiscard]] __device__ __forceinline__ Tile writing_keys() const {
    return key_tile(layout.writing_keys);
  }
  [[nodiscard]] __device__ __forceinline__ Tile values() const {
    return {data + layout.values, layout.value_bytes};
  }
  [[nodiscard]] __device__ __forceinline__ Tile write_gates() const {
    return {data + layout.write_gates, layout.write_gate_bytes};
  }
};

// One of kProducerWarps warps, each of which moves its own band of every chunk's rows.
// kStreams is as for load_rows.
template <typename Element, bool kStreams = false>
class Producer {
 public:
  __device__ __forceinline__ Producer(const Problem& problem, const Workspace& workspace,
                                      const Slice& slice, const ChunkRun& run, int index)
      : problem_(problem),
        workspace_(workspace),
        band_(index * kBandRows),
        rows_(run.end - run.begin - band_),
        records_(run.records),
        erasing_keys_(slice.key_rows(workspace, kErasingKeys, run.begin + band_, problem.key_dim)),
        queries_(slice.key_rows(workspace, kQueries, run.begin + band_, problem.key_dim)),
        writing_keys_(slice.key_rows(workspace, kWritingKeys, run.begin + band_, problem.key_dim)),
        values_(slice.value_rows(problem.v, run.begin + band_)),
        write_gates_(slice.write_gate_rows(problem, workspace, run.begin + band_)),
        outputs_(slice.value_rows(problem.out, run.begin + band_)) {}

  [[nodiscard]] __device__ __forceinline__ bool is_aligned() const {
    const auto all = [](const auto&... rows) { return (rows.is_made_of(kCopyBytes) && ...); };
    return all(erasing_keys_, queries_, values_, outputs_) &&
           (!workspace_.writing_keys.present() || all(writing_keys_)) &&
           (!problem_.w.present() || all(write_gates_));
  }

  __device__ __forceinline__ void load_erasing_keys(const Stage<Element>& stage, int chunk) const {
    load<4>(stage.erasing_keys(), erasing_keys_, chunk);
  }

  __device__ __forceinline__ void load_queries(const Stage<Element>& stage, int chunk) const {
    load<4>(stage.queries(), queries_, chunk);
  }

  __device__ __forceinline__ void load_writing_keys(const Stage<Element>& stage, int chunk) const {
    if (workspace_.writing_keys.present()) {
      load<4>(stage.writing_keys(), writing_keys_, chunk);
    }
  }

  __device__ __forceinline__ void load_record_and_values(const Stage<Element>& stage,
                                                         int chunk) const {
    const uint32_t to = ptx::shared_address(stage.data);
    const std::byte* from = records_ + int64_t{chunk * problem_.value_heads} * stage.record_bytes();
    const int own_byte = (band_ / kBandRows * 32 + lane_index()) * kCopyBytes;
    // For fp32, a warp copies its band of the four scales itself, since `split` changes them.
    constexpr int kScalesAt = offsetof(ChunkRecord, erase);
    constexpr int kScalesEnd = offsetof(ChunkRecord, grows);
#pragma unroll 4
    for (int first = 0; first < stage.record_bytes(); first += kProducerWarps * 32 * kCopyBytes) {
      const int byte = first + own_byte;
      if (byte < stage.record_bytes() &&
          !(kIsFloat<Element> && byte >= kScalesAt && byte < kScalesEnd)) {
        ptx::copy_async_16(to + byte, from + byte);
      }
    }
    if (kIsFloat<Element> && lane_index() < 8) {
      const int token = band_ + lane_index() % 2 * 4;
      const int byte = kScalesAt + (lane_index() / 2 * kChunk + token) * sizeof(float);
      ptx::copy_async_16(to + byte, from + byte);
    }
    load(stage.values(), values_, chunk);
    if (problem_.w.present()) {
      load(stage.write_gates(), write_gates_, chunk);
    }
  }

  __device__ __forceinline__ void load_chunk(const Stage<Element>& stage, int chunk,
                                             bool with_queries) const {
    load_erasing_keys(stage, chunk);
    if (with_queries) {
      load_queries(stage, chunk);
    }
    load_writing_keys(stage, chunk);
    load_record_and_values(stage, chunk);
  }

  // Starts a chunk on its way from DRAM to L2.
  __device__ __forceinline__ void prefetch_chunk(const Stage<Element>& stage, int chunk,
                                                 bool with_queries) const {
    constexpr int kLineBytes = 128;
    const int row = chunk * kChunk + lane_index() % kBandRows;
    const auto prefetch = [&](const Rows& rows) {
      if (const int byte = lane_index() / kBandRows * kLineBytes;
          byte < rows.width && row < rows_) {
        ptx::prefetch_l2(rows.row(row) + byte);
      }
    };
    prefetch(erasing_keys_);
    if (with_queries) {
      prefetch(queries_);
    }
    if (workspace_.writing_keys.present()) {
      prefetch(writing_keys_);
    }
    prefetch(values_);
    if (problem_.w.present()) {
      prefetch(write_gates_);
    }
    if (const int byte = (kProducerWarps * lane_index() + band_ / kBandRows) * kLineBytes;
        byte < stage.record_bytes()) {
      ptx::prefetch_l2(records_ + int64_t{chunk * problem_.value_heads} * stage.record_bytes() +
                       byte);
    }
  }

  // Splits an fp32 operand that has arrived, as must the band's scales, which take up its own.
  template <int kMostKeys>
  __device__ __forceinline__ void split(const Stage<Element>& stage, int operand) const {
    const StageLayout& layout = stage.layout;
    const int key_offset = operand == kErasingKeys ? layout.erasing_keys : layout.writing_keys;
    const Tile tile = stage.key_tile(operand == kQueries ? layout.queries : key_offset);
    const bool writes = operand == workspace_.last_operand();
    split_band<kMostKeys>(tile.from_row(band_), [&](int row, float factor) {
      ChunkRecord& record = stage.record();
      record.read[band_ + row] *= operand == kQueries ? factor : 1.0F;
      record.erase[band_ + row] *= operand == kErasingKeys ? factor : 1.0F;
      record.carry[band_ + row] *= writes ? factor : 1.0F;
    });
  }

  // The band may be refilled at once.
  __device__ __forceinline__ void store_outputs(const Stage<Element>& stage, int chunk) const {
    store_rows<kBandRows, 8, kStreams>(stage.values().from_row(band_),
                                       outputs_.from_row(chunk * kChunk), rows_ - chunk * kChunk);
    __syncwarp();
  }

 private:
  template <int kUnroll = 1>
  __device__ __forceinline__ void load(const Tile& tile, const Rows& rows, int chunk) const {
    load_rows<kBandRows, 8, kUnroll, kStreams>(tile.from_row(band_), rows.from_row(chunk * kChunk),
                                               rows_ - chunk * kChunk);
  }

  const Problem& problem_;
  const Workspace& workspace_;
  int band_;
  int rows_;
  const std::byte* records_;
  Rows erasing_keys_;
  Rows queries_;
  Rows writing_keys_;
  Rows values_;
  Rows write_gates_;
  Rows outputs_;
};

}  // namespace deltarule::detail::gpu::prefill::two_pass::sm80
