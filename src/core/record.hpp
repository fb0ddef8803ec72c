// One head's token in fp32, ready for the recurrence. The serving log stores the first part of it.
#pragma once

#include <cstdint>

#include "core/host_device.hpp"
#include "core/views.hpp"

namespace deltarule::detail {

// q and k stay as they came: their norms, like the scalar gates, are folded into these factors.
struct alignas(16) RecordScales {
  float decay;  // exp(g), or kDecayPerChannel
  float erase;  // multiplies S^T (the erase row)
  float key;
  float query;
};

inline constexpr float kDecayPerChannel = -1.0F;

// Rows of keys are padded with zeros to 64, 128, 256 or 512.
DELTARULE_SHARED constexpr int32_t padded_keys(int32_t key_dim) {
  int32_t padded = 64;
  while (padded < key_dim) {
    padded *= 2;
  }
  return padded;
}

// Offsets in floats from a record's RecordScales. The value row holds w * v until the token is run,
// and then the update u * scales.key, so that S = Diag(decay) S + key value^T replays the token.
struct RecordLayout {
  static constexpr int32_t kKey = 4;
  int32_t value = 0;
  int32_t decay = 0;  // present only if the decay is per channel
  int32_t query = 0;  // what lies before this is enough to replay
  int32_t erase = 0;  // beta * k; the key row itself if beta is a scalar
  int32_t size = 0;
};

DELTARULE_SHARED constexpr RecordLayout record_layout(int32_t key_dim, int32_t columns,
                                                      bool channel_decay, bool channel_erase) {
  const int32_t keys = padded_keys(key_dim);
  RecordLayout layout;
  layout.value = RecordLayout::kKey + keys;
  layout.decay = layout.value + ceil_div(columns, 32) * 32;
  layout.query = layout.decay + (channel_decay ? keys : 0);
  layout.erase = channel_erase ? layout.query + keys : RecordLayout::kKey;
  layout.size = layout.query + (channel_erase ? 2 : 1) * keys;
  return layout;
}

}  // namespace deltarule::detail
