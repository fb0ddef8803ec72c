// Plans the recurrent GPU kernels: how a state is cut into the tiles that warps hold.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/problem.hpp"
#include "core/record.hpp"
#include "plan/chip.hpp"

namespace deltarule::detail {

enum class TileAccess : uint8_t {
  kKeyRows,    // [K, V] states; these two move four aligned elements at once, tokens too
  kValueRows,  // [V, K] states
  kElements,   // any layout, size and alignment, an element at a time
};

// A warp holds every key of a few columns, and each thread `quads` groups of 4 keys by 4 columns.
struct TileShape {
  int32_t keys = 0;
  int32_t quads = 0;
  TileAccess access = TileAccess::kElements;

  [[nodiscard]] constexpr int32_t columns() const { return 512 * quads / keys; }
  [[nodiscard]] constexpr int32_t cells() const { return 512 * quads; }
  // Those that half a multiprocessor's registers can hold.
  [[nodiscard]] constexpr int32_t most_warps() const { return 32 / quads; }
};

constexpr int32_t tile_quads(int32_t keys) { return keys <= 128 ? 4 : 8; }
inline constexpr int32_t kMostVectorisedKeys = 256;

// Every row of the tokens and of the states starts at a multiple of four elements.
bool is_vectorised(const Problem& problem);
bool is_vectorised(const TokenView& view);
TileShape choose_tile(const Problem& problem);

// What a block must read to learn where its sequence lies, and whether it is sound.
enum class Indices : uint8_t {
  kSettled,  // at most the screen's table
  kPlain,    // at most offsets, and the slots of a pool that the call updates
  kAny,
};

Indices classify_indices(const Problem& problem);

// Which states a block sends on their way to L2.
struct Prefetch {
  int32_t first = 0;   // its own, if its sequence is one of so many first ones
  int32_t ahead = 0;   // that of the sequence so many after its own
  uint32_t bytes = 0;  // of each
};

// For `parts` blocks to a head, which look `ahead_kib` ahead.
Prefetch plan_prefetch(const Problem& problem, int32_t parts, int64_t ahead_kib);

struct StripPlan {
  TileShape tile;
  RecordLayout record;
  Prefetch prefetch;
  int32_t warps = 0;   // and the tokens staged at once
  int32_t strips = 0;  // blocks for each head
  size_t shared_bytes = 0;
  Indices indices = Indices::kAny;
  bool has_indices = false;        // the kernel must read memory to learn where its sequence lies
  bool stores_on_the_way = false;  // or clamps
};

StripPlan plan_strips(const Problem& problem);

inline constexpr int32_t kDirectKeys = 128;
inline constexpr int32_t kDirectThreadsPerColumn = 4;
inline constexpr int32_t kNarrowColumns = 32;
inline constexpr int32_t kWideColumns = 64;

struct DirectPlan {
  Prefetch prefetch;
  int32_t columns = 0;  // of a block
  int32_t strips = 0;
  float scale = 0;
  Indices indices = Indices::kAny;
  bool has_indices = false;
};

// The kernels that stage nothing take the sequences of up to `longest` tokens, and are faster.
bool prefers_direct(const Problem& problem, int64_t longest);
DirectPlan plan_direct(const Problem& problem);

inline constexpr int32_t kLargestCluster = 8;
inline constexpr int32_t kWidestColumns = 128;

// The direct kernel with the layer around it. A cluster takes the value heads of one q/k head, and
// its blocks share the convolution of q and k.
struct DirectLayerPlan {
  DirectPlan direct;
  int32_t cluster_blocks = 0;  // 0: the kernel cannot take the problem
  int32_t key_channels = 0;    // of q and k together, for each block
  bool may_be_plain = false;   // single tokens, and no state is stored on the way
};

DirectLayerPlan plan_direct_layer(const Problem& problem, const Chip& chip);
// Whether that kernel should take the sequences of up to `longest` tokens.
bool prefers_direct_layer(const Problem& problem, const Chip& chip, int64_t longest);

}  // namespace deltarule::detail
