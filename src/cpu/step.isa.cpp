// Each layout makes two passes: one finds the update u, the other writes the state and reads the
// output from it. The second has three times the arithmetic and finds its rows in the cache.
#include "cpu/step.hpp"

#include "cpu/simd/convert.hpp"

namespace deltarule::detail::cpu::DELTARULE_CPU_ISA {
namespace {

// Rows handled together: with their factors, they fit the registers of every instruction set.
constexpr int kGroupRows = 4;
static_assert(kPadding % kGroupRows == 0);

template <typename Element, bool kClamps>
class Stepper {
 public:
  explicit Stepper(const Step& step)
      : token_(*step.token),
        value_(step.value),
        output_(step.output),
        keys_(step.keys),
        columns_(step.columns),
        limit_(step.state_limit),
        source_(static_cast<const Element*>(step.source.data)),
        target_(static_cast<Element*>(step.target.data)),
        upcoming_(static_cast<const Element*>(step.upcoming)),
        source_stride_(step.source.row_stride),
        target_stride_(step.target.row_stride) {}

  DELTARULE_INLINE void step_key_rows() const {
    alignas(kCacheLine) float update[DELTARULE_MAX_HEAD_DIM];
    for (int column = 0; column < columns_; column += kLanes) {
      store(update + column, Floats{});
      store(output_ + column, Floats{});
    }
    for (int key = 0; key < keys_; key += kGroupRows) {
      recall_key_rows(key, update);
    }
    for (int column = 0; column < columns_; column += kLanes) {
      store(update + column, load(value_ + column) - load(update + column));
    }
    for (int key = 0; key < keys_; key += kGroupRows) {
      write_key_rows(key, update);
    }
  }

  DELTARULE_INLINE void step_value_rows() const {
    for (int column = 0; column < columns_; column += kLanes) {
      alignas(kCacheLine) float update[kLanes];
      store(update, load(value_ + column) - recall_value_rows(column));
      Floats outputs[kLanes];
      for (int row = 0; row < kLanes; row += kGroupRows) {
        write_value_rows(column + row, update + row, outputs + row);
      }
      store(output_ + column, row_sums(outputs));
    }
  }

 private:
  // Writes one vector of the new state, and returns it as the output reads it.
  [[nodiscard]] DELTARULE_INLINE Floats write(int64_t row, int offset, Floats decay, Floats key,
                                              Floats update) const {
    const int64_t index = row * source_stride_ + offset;
    if (upcoming_ != nullptr) {
      __builtin_prefetch(upcoming_ + index, 0, 2);
    }
    const Floats state = multiply_add(key, update, decay * load(source_ + index));
    store(target_ + row * target_stride_ + offset,
          kClamps ? at_most(at_least(state, broadcast(-limit_)), broadcast(limit_)) : state);
    return state;
  }

  DELTARULE_INLINE void recall_key_rows(int first, float* recalled) const {
    Floats erase[kGroupRows];
    DELTARULE_UNROLL
    for (int row = 0; row < kGroupRows; ++row) {
      erase[row] = broadcast(token_.erase[first + row] * token_.decay[first + row]);
    }
    for (int column = 0; column < columns_; column += kLanes) {
      Floats total = load(recalled + column);
      DELTARULE_UNROLL
      for (int row = 0; row < kGroupRows; ++row) {
        total = multiply_add(erase[row], load(source_ + (first + row) * source_stride_ + column),
                             total);
      }
      store(recalled + column, total);
    }
  }

  DELTARULE_INLINE void write_key_rows(int first, const float* updates) const {
    Floats decay[kGroupRows];
    Floats key[kGroupRows];
    Floats query[kGroupRows];
    DELTARULE_UNROLL
    for (int row = 0; row < kGroupRows; ++row) {
      decay[row] = broadcast(token_.decay[first + row]);
      key[row] = broadcast(token_.key[first + row]);
      query[row] = broadcast(token_.query[first + row]);
    }
    for (int column = 0; column < columns_; column += kLanes) {
      const Floats update = load(updates + column);
      Floats total = load(output_ + column);
      DELTARULE_UNROLL
      for (int row = 0; row < kGroupRows; ++row) {
        total = multiply_add(query[row], write(first + row, column, decay[row], key[row], update),
                             total);
      }
      store(output_ + column, total);
    }
  }

  [[nodiscard]] DELTARULE_INLINE Floats recall_value_rows(int first) const {
    Floats totals[kLanes] = {};
    for (int channel = 0; channel < keys_; channel += kLanes) {
      const Floats erase = load(token_.erase + channel) * load(token_.decay + channel);
      DELTARULE_UNROLL
      for (int row = 0; row < kLanes; ++row) {
        totals[row] = multiply_add(erase, load(source_ + (first + row) * source_stride_ + channel),
                                   totals[row]);
      }
    }
    return row_sums(totals);
  }

  DELTARULE_INLINE void write_value_rows(int first, const float* updates, Floats* outputs) const {
    Floats update[kGroupRows];
    Floats totals[kGroupRows] = {};
    DELTARULE_UNROLL
    for (int row = 0; row < kGroupRows; ++row) {
      update[row] = broadcast(updates[row]);
    }
    for (int channel = 0; channel < keys_; channel += kLanes) {
      const Floats decay = load(token_.decay + channel);
      const Floats key = load(token_.key + channel);
      const Floats query = load(token_.query + channel);
      DELTARULE_UNROLL
      for (int row = 0; row < kGroupRows; ++row) {
        totals[row] =
            multiply_add(query, write(first + row, channel, decay, key, update[row]), totals[row]);
      }
    }
    DELTARULE_UNROLL
    for (int row = 0; row < kGroupRows; ++row) {
      outputs[row] = totals[row];
    }
  }

  const Token& token_;
  const float* value_;
  float* output_;
  int keys_;
  int columns_;
  float limit_;
  const Element* source_;
  Element* target_;
  const Element* upcoming_;
  int64_t source_stride_;
  int64_t target_stride_;
};

template <typename Element, bool kClamps>
void step_in_layout(const Step& step) {
  const Stepper<Element, kClamps> stepper(step);
  if (step.source.rows_are_keys()) {
    stepper.step_key_rows();
  } else {
    stepper.step_value_rows();
  }
}

template <typename Element>
void step_with_limit(const Step& step) {
  if (step.state_limit > 0) {
    step_in_layout<Element, true>(step);
  } else {
    step_in_layout<Element, false>(step);
  }
}

}  // namespace

void take_step(const Step& step) {
  if (step.source.dtype == DELTARULE_F32) {
    step_with_limit<float>(step);
  } else {
    step_with_limit<Bf16>(step);
  }
}

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
