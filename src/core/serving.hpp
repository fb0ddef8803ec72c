// The checked form of the serving options (deltarule/serving.h).
#pragma once

#include <cstdint>

#include "core/pools.hpp"
#include "core/record.hpp"
#include "core/views.hpp"
#include "deltarule/serving.h"

namespace deltarule::detail {

// Starts each head's log. Its entries are the final tokens that the state lacks, then the drafts.
struct alignas(16) LogHeader {
  int32_t committed;
  int32_t drafts;
  uint32_t lineage[DELTARULE_MAX_DRAFTS];  // of each draft: its own bit and its ancestors'
  uint32_t form;                           // LogForm bits; none in an empty log
  // The last call's length, if it was given as drafts but taken as final. None may be rejected.
  int32_t prompt;
};

// The layout of the state that a log's entries belong to, and whether they decay per channel.
enum LogForm : uint8_t { kLoggedKv = 1, kLoggedVk = 2, kLoggedChannels = 4 };

inline constexpr int32_t kLogHeaderFloats = sizeof(LogHeader) / sizeof(float);

// Every entry has room for a decay per channel, so that a log's size does not depend on the
// variant.
DELTARULE_SHARED constexpr int32_t log_entry_floats(int32_t key_dim, int32_t value_dim) {
  return record_layout(key_dim, value_dim, true, false).query;
}

struct LogView {
  float* data = nullptr;
  int64_t slot_stride = 0;
  int64_t head_stride = 0;
  int32_t entry_floats = 0;
  int32_t capacity = 0;
  uint8_t roles = 0;            // a bit for each StateRole whose tensor is the log's pool
  bool holds_drafts = false;    // the call's tokens are drafts
  bool only_flushes = false;    // the call logs no token
  bool follows_layout = false;  // a flush of square states takes the layout from each header

  [[nodiscard]] DELTARULE_SHARED bool present() const { return capacity != 0; }
  [[nodiscard]] DELTARULE_SHARED bool takes_tokens() const { return present() && !only_flushes; }
  [[nodiscard]] DELTARULE_SHARED bool covers(StateRole role) const {
    return (roles >> role & 1) != 0;
  }
  [[nodiscard]] DELTARULE_SHARED LogHeader* header(int64_t slot, int32_t head) const {
    return reinterpret_cast<LogHeader*>(data + slot * slot_stride + head * head_stride);
  }
  [[nodiscard]] DELTARULE_SHARED float* entry(LogHeader* owner, int32_t index) const {
    return reinterpret_cast<float*>(owner + 1) + int64_t{index} * entry_floats;
  }
};

// [slot, channel, column]; weights have one slot, and biases one column too.
struct ChannelView {
  void* data = nullptr;
  int64_t slot_stride = 0;
  int64_t channel_stride = 0;
  int64_t column_stride = 0;
  int32_t columns = 0;
  int32_t dtype = 0;

  [[nodiscard]] DELTARULE_SHARED bool present() const { return dtype != 0; }
  [[nodiscard]] DELTARULE_SHARED int64_t offset(int64_t slot, int64_t channel) const {
    return slot * slot_stride + channel * channel_stride;
  }
};

struct Convolution {
  ChannelView weight, bias, state;
  int32_t channels = 0;

  [[nodiscard]] DELTARULE_SHARED bool present() const { return weight.present(); }
};

struct GatedNorm {
  TokenView gate;
  ChannelView weight;
  float epsilon = 0;
  deltarule_norm_activation activation = DELTARULE_NORM_SILU;

  [[nodiscard]] DELTARULE_SHARED bool present() const { return gate.present(); }
};

struct Serving {
  IndexView parents, accepted;
  LogView log;
  Convolution convolution;
  GatedNorm norm;
  bool resumes_token_state = false;  // sequences start from one of their token_states

  [[nodiscard]] DELTARULE_SHARED bool has_drafts() const {
    return parents.present() || accepted.present() || log.present();
  }
  [[nodiscard]] DELTARULE_SHARED bool has_layer() const {
    return convolution.present() || norm.present();
  }
  // The kernels that hold a whole head are the only ones for these.
  [[nodiscard]] DELTARULE_SHARED bool logs_or_branches() const {
    return log.takes_tokens() || parents.present();
  }
};

}  // namespace deltarule::detail
