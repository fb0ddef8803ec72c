#include "row.hpp"

#include <charconv>
#include <sstream>
#include <stdexcept>
#include <string_view>

namespace deltarule::bench {
namespace {

template <typename Field>
bool choose(std::string_view word, std::string_view name, Field& field, int32_t value = 1) {
  if (word == name) {
    field = static_cast<Field>(value);
  }
  return word == name;
}

bool count(std::string_view word, std::string_view prefix, int32_t& field) {
  const char* end = word.data() + word.size();
  return word.starts_with(prefix) &&
         std::from_chars(word.data() + prefix.size(), end, field) ==
             std::from_chars_result{end, {}} &&
         field > 0;
}

}  // namespace

Row::Row(const std::string& words) {
  std::istringstream stream(words);
  for (std::string word; stream >> word;) {
    const bool known = word == "gdn" || choose(word, "kda", channel_decay) ||
                       choose(word, "gdn2", channel_gates) || count(word, "tokens=", tokens) ||
                       count(word, "threads=", threads) || count(word, "qk_heads=", qk_heads) ||
                       count(word, "heads=", heads) || choose(word, "fp32", dtype, DELTARULE_F32) ||
                       choose(word, "bf16", dtype, DELTARULE_BF16) ||
                       choose(word, "fp16", dtype, DELTARULE_F16) ||
                       choose(word, "kv", layout, DELTARULE_STATE_KV) ||
                       choose(word, "vk", layout, DELTARULE_STATE_VK) ||
                       choose(word, "baseline", isa, DELTARULE_ISA_BASELINE) ||
                       choose(word, "avx2", isa, DELTARULE_ISA_AVX2) ||
                       choose(word, "avx512", isa, DELTARULE_ISA_AVX512) ||
                       choose(word, "copy", copy) || choose(word, "dram", dram) ||
                       choose(word, "denormal", denormal) || choose(word, "alone", alone);
    if (!known) {
      throw std::invalid_argument("expected a word of a row, got '" + word + "'");
    }
  }
  channel_decay = channel_decay || channel_gates;
  alone = alone || dram;
}

}  // namespace deltarule::bench
