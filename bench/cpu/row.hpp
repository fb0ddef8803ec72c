// One row of the CPU benchmark, written as words such as "kda bf16 tokens=512 threads=2".
#pragma once

#include <cstdint>
#include <string>

#include "deltarule/deltarule.h"

namespace deltarule::bench {

inline constexpr int64_t kDim = 128;

inline constexpr const char* kRowWords =
    "  tokens=N threads=N qk_heads=N heads=N    by default 1, 1, 16 and 32\n"
    "  gdn | kda | gdn2      fp32 | bf16 | fp16      kv | vk      baseline | avx2 | avx512\n"
    "  copy       the final state is apart from the initial one\n"
    "  dram       cycle through more states than the caches hold\n"
    "  denormal   the state and the values are denormal\n"
    "  alone      no peers\n";

struct Row {
  // Throws std::invalid_argument for a word that it does not know.
  explicit Row(const std::string& words);

  int32_t tokens = 1;
  int32_t threads = 1;
  int32_t qk_heads = 16;
  int32_t heads = 32;
  int32_t dtype = DELTARULE_F32;
  int32_t layout = DELTARULE_STATE_KV;
  int32_t isa = DELTARULE_ISA_BEST;
  bool channel_decay = false;
  bool channel_gates = false;
  bool copy = false;
  bool dram = false;
  bool denormal = false;
  bool alone = false;
};

}  // namespace deltarule::bench
