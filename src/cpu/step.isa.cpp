// A step makes two passes over the state, with two operations an element in each:
//
//     read:   u = value - (decay * erase) S,  o = (decay * query) S + (query . key) u
//     write:  S = decay S + key^T u
//
// The read waits for memory and the write does not, so they take turns, a few rows at a time, and
// memory streams at an even rate. In the [V, K] layout the write follows one group of rows behind.
// In [K, V] it needs the whole read, so it follows one head behind.
#include "cpu/step.hpp"

#include "cpu/simd/convert.hpp"

namespace deltarule::detail::cpu::DELTARULE_CPU_ISA {
namespace {

constexpr int kGroupRows = kLanes == 16 ? 8 : 4;
static_assert(kPadding % kGroupRows == 0);

// Keeps the compiler from loading an element again for each of its uses.
template <typename Element>
DELTARULE_INLINE Floats load_once(const Element* source) {
  Floats vector = load(source);
#ifdef __x86_64__
  asm("" : "+v"(vector));
#endif
  return vector;
}

template <typename Visitor>
DELTARULE_INLINE void for_each_row(Visitor visitor) {
  DELTARULE_UNROLL
  for (int64_t row = 0; row < kGroupRows; ++row) {
    visitor(row);
  }
}

// A stream of prefetches. It runs on past the end of a head, where a pool has the next one.
// The L1 cache allows too few requests in flight for DRAM's latency, so a second stream, further
// ahead, fills the L2 cache.
struct Lookahead {
  static constexpr uintptr_t kFurtherLines = 96;

  uintptr_t address = 0;
  uintptr_t pace = 0;  // 0 where rows have gaps, which may belong to another thread

  template <int kLines>
  DELTARULE_INLINE void fetch() {
    DELTARULE_UNROLL
    for (uintptr_t line = 0; line < kLines; ++line) {
      __builtin_prefetch(reinterpret_cast<void*>(address + line * kCacheLine));
      __builtin_prefetch(
          reinterpret_cast<void*>(address + pace * kFurtherLines + line * kCacheLine), 0, kIntoL2);
    }
    address += pace * kLines;
  }
};

template <typename Element>
struct Rows {
  Element* first;
  int64_t stride;

  DELTARULE_INLINE Rows(const StateBlock& block, int64_t row)
      : first(static_cast<Element*>(block.data) + row * block.row_stride),
        stride(block.row_stride) {}

  [[nodiscard]] DELTARULE_INLINE Element* at(int64_t row, int64_t offset) const {
    return first + row * stride + offset;
  }

  [[nodiscard]] DELTARULE_INLINE Lookahead lookahead(int width) const {
    constexpr uintptr_t kDistance = 384 * kGroupRows;  // bytes
    const auto address = reinterpret_cast<uintptr_t>(first);
    return stride == width ? Lookahead{address + kDistance, kCacheLine} : Lookahead{address, 0};
  }
};

// Calls visitor(offset) for each vector of a row, and each_line() once for each cache line.
template <typename Element, typename EachLine, typename Visitor>
DELTARULE_INLINE void walk_row(int64_t width, EachLine each_line, Visitor visitor) {
  constexpr int64_t kLineElements = kCacheLine / sizeof(Element);
  int64_t line = 0;
#pragma GCC unroll 1
  for (; line + kLineElements <= width; line += kLineElements) {
    each_line();
    DELTARULE_UNROLL
    for (int64_t offset = 0; offset < kLineElements; offset += kLanes) {
      visitor(line + offset);
    }
  }
  if constexpr (kLineElements > kLanes) {
#pragma GCC unroll 1
    for (; line < width; line += kLanes) {
      visitor(line);
    }
  }
}

// The passes over one group of rows. Each fetches half of a later group.
template <typename Element, bool kClamps>
class Passes {
 public:
  DELTARULE_INLINE void aim(const Step& step, int row, int width) {
    ahead_ = Rows<Element>(step.source, row).lookahead(width);
  }

  DELTARULE_INLINE void read_key_rows(OpenStep& open, int first) {
    Floats erases[kGroupRows];
    Floats queries[kGroupRows];
    for_each_row([&](int64_t row) {
      erases[row] = broadcast(open.erase[first + row]);
      queries[row] = broadcast(open.query[first + row]);
    });
    const Rows<Element> source(open.step.source, first);
    float* outputs = open.step.output;
    walk(open.step.columns, [&](int64_t column) DELTARULE_INLINE_LAMBDA {
      Floats recalled = load(open.update + column);
      Floats output = load(outputs + column);
      for_each_row([&](int64_t row) {
        const Floats state = load_once(source.at(row, column));
        recalled = multiply_add(erases[row], state, recalled);
        output = multiply_add(queries[row], state, output);
      });
      store(open.update + column, recalled);
      store(outputs + column, output);
    });
  }

  DELTARULE_INLINE void write_key_rows(const OpenStep& open, int first) {
    Floats decays[kGroupRows];
    Floats keys[kGroupRows];
    for_each_row([&](int64_t row) {
      decays[row] = broadcast(open.step.token->decay[first + row]);
      keys[row] = broadcast(open.step.token->key[first + row]);
    });
    write(open.step, first, open.step.columns, [&](int64_t column) {
      return [&, update = load(open.update + column)](int64_t row, Floats state) {
        return multiply_add(keys[row], update, decays[row] * state);
      };
    });
  }

  DELTARULE_INLINE void read_value_rows(OpenStep& open, int first) {
    Floats totals[2 * kGroupRows] = {};  // what each row recalls, then its output
    const Rows<Element> source(open.step.source, first);
    walk(open.step.keys, [&](int64_t channel) DELTARULE_INLINE_LAMBDA {
      const Floats erase = load(open.erase + channel);
      const Floats query = load(open.query + channel);
      for_each_row([&](int64_t row) {
        const Floats state = load_once(source.at(row, channel));
        totals[row] = multiply_add(erase, state, totals[row]);
        totals[kGroupRows + row] = multiply_add(query, state, totals[kGroupRows + row]);
      });
    });
    float sums[2 * kGroupRows];
    for (int index = 0; index < 2 * kGroupRows; index += kLanes) {
      store(sums + index, row_sums(totals + index));
    }
    __builtin_memcpy(open.update + first, sums, sizeof sums / 2);
    __builtin_memcpy(open.step.output + first, sums + kGroupRows, sizeof sums / 2);
  }

  DELTARULE_INLINE void write_value_rows(const OpenStep& open, int first) {
    Floats updates[kGroupRows];
    for_each_row([&](int64_t row) {
      updates[row] = broadcast(open.step.value[first + row]) - broadcast(open.update[first + row]);
    });
    const Token& token = *open.step.token;
    write(open.step, first, open.step.keys, [&](int64_t channel) {
      return
          [&, decay = load(token.decay + channel), key = load(token.key + channel)](
              int64_t row, Floats state) { return multiply_add(key, updates[row], decay * state); };
    });
  }

 private:
  template <typename Visitor>
  DELTARULE_INLINE void walk(int width, Visitor visitor) {
    walk_row<Element>(
        width, [this] { ahead_.fetch<kGroupRows / 2>(); }, visitor);
  }

  // rule_at(offset) returns the function that advances each row's vector there.
  template <typename RuleAt>
  DELTARULE_INLINE void write(const Step& step, int first, int width, RuleAt rule_at) {
    const Rows<Element> source(step.source, first);
    const Rows<Element> target(step.target, first);
    const Floats limit = broadcast(step.state_limit);
    const auto advance = [&](const Rows<Element>& written, int64_t offset) DELTARULE_INLINE_LAMBDA {
      const auto rule = rule_at(offset);
      for_each_row([&](int64_t row) {
        const Floats state = rule(row, load(source.at(row, offset)));
        store(written.at(row, offset), kClamps ? at_most(at_least(state, -limit), limit) : state);
      });
    };
    if (source.first == target.first && source.stride == target.stride) {
      walk(width, [&](int64_t offset) DELTARULE_INLINE_LAMBDA { advance(source, offset); });
      return;
    }
    Lookahead target_ahead = target.lookahead(width);
    walk_row<Element>(
        width,
        [&] {
          ahead_.fetch<kGroupRows / 2>();
          target_ahead.fetch<kGroupRows>();
        },
        [&](int64_t offset) DELTARULE_INLINE_LAMBDA { advance(target, offset); });
  }

  Lookahead ahead_;
};

template <typename Element, bool kClamps>
void run_passes(const Step& step, const OpenStep* closing, OpenStep* opening) {
  Passes<Element, kClamps> passes;
  if (step.source.rows_are_keys()) {
    for (int key = 0; key < step.keys; key += kGroupRows) {
      passes.aim(step, key, step.columns);
      if (opening != nullptr) {
        passes.read_key_rows(*opening, key);
      }
      if (closing != nullptr) {
        passes.write_key_rows(*closing, key);
      }
    }
  } else if (opening != nullptr) {
    for (int column = 0; column <= step.columns; column += kGroupRows) {
      passes.aim(step, column, step.keys);
      if (column < step.columns) {
        passes.read_value_rows(*opening, column);
      }
      if (column > 0) {
        passes.write_value_rows(*opening, column - kGroupRows);
      }
    }
  }
}

// Returns query . key.
float prepare_read(OpenStep& open) {
  const Token& token = *open.step.token;
  Floats overlap{};
  for (int channel = 0; channel < open.step.keys; channel += kLanes) {
    const Floats decay = load(token.decay + channel);
    const Floats query = load(token.query + channel);
    store(open.erase + channel, decay * load(token.erase + channel));
    store(open.query + channel, decay * query);
    overlap = multiply_add(query, load(token.key + channel), overlap);
  }
  for (int column = 0; column < open.step.columns; column += kLanes) {
    store(open.update + column, Floats{});
    store(open.step.output + column, Floats{});
  }
  return sum(overlap);
}

// Turns what the state recalled into u, and completes the output.
void finish_read(OpenStep& open, float query_dot_key) {
  const Step& step = open.step;
  for (int column = 0; column < step.columns; column += kLanes) {
    const Floats update = load(step.value + column) - load(open.update + column);
    store(open.update + column, update);
    store(step.output + column,
          multiply_add(broadcast(query_dot_key), update, load(step.output + column)));
    if (step.update != nullptr) {
      store(step.update + column, update);
    }
  }
}

}  // namespace

void overlap_steps(const OpenStep* closing, OpenStep* opening) {
  if (closing == nullptr && opening == nullptr) {
    return;
  }
  const Step& step = opening != nullptr ? opening->step : closing->step;
  const float query_dot_key = opening != nullptr ? prepare_read(*opening) : 0;
  const bool clamps = step.state_limit > 0;
  with_elements(step.source.data, step.source.dtype, [&]<typename Element>(Element* /*data*/) {
    (clamps ? run_passes<Element, true> : run_passes<Element, false>)(step, closing, opening);
  });
  if (opening != nullptr) {
    finish_read(*opening, query_dot_key);
  }
}

void take_step(const Step& step) {
  OpenStep open;
  open.step = step;
  overlap_steps(nullptr, &open);
  overlap_steps(&open, nullptr);
}

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
