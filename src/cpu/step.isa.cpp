// A step makes two passes over the state, with two operations an element in each:
//
//     read:   u = value - (decay * erase) S,  o = (decay * query) S + (query . key) u
//     write:  S = decay S + key^T u
//
// Both walk memory in order, a block of rows at a time, and hold a segment of a row in registers.
#include "cpu/step.hpp"

#include "cpu/simd/convert.hpp"

namespace deltarule::detail::cpu::DELTARULE_CPU_ISA {
namespace {

// Keeps the compiler from loading an element again for each of its uses.
template <typename Element>
DELTARULE_INLINE Floats load_once(const Element* source) {
  Floats vector = load(source);
#ifdef __x86_64__
  asm("" : "+v"(vector));
#endif
  return vector;
}

// Fetches what lies kBytes past the vector at `row + offset`, once for each cache line.
template <int kBytes, typename Element>
DELTARULE_INLINE void prefetch(const Element* row, int64_t offset) {
  if (offset * sizeof(Element) % kCacheLine == 0) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie outside the state
    __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<intptr_t>(row + offset) + kBytes));
  }
}

constexpr int kWidestSegment = kRegisters / 4;  // vectors

template <int kCount>
struct Vectors {
  Floats at[kCount];

  DELTARULE_INLINE explicit Vectors(const float* source) {
    for_each([&](int64_t offset, Floats& vector) { vector = load(source + offset); });
  }
  DELTARULE_INLINE void save(float* target) {
    for_each([&](int64_t offset, Floats vector) { store(target + offset, vector); });
  }
  DELTARULE_INLINE Floats& operator[](int64_t offset) { return at[offset / kLanes]; }

  template <typename Visitor>
  DELTARULE_INLINE void for_each(Visitor visitor) {
    DELTARULE_UNROLL
    for (int64_t index = 0; index < kCount; ++index) {
      visitor(index * kLanes, at[index]);
    }
  }
};

// Covers [first, width) with calls of visitor<vectors>(offset), widest first.
template <int kVectors = kWidestSegment, typename Visitor>
DELTARULE_INLINE void for_each_segment(int width, Visitor visitor, int first = 0) {
  for (; first + kVectors * kLanes <= width; first += kVectors * kLanes) {
    visitor.template operator()<kVectors>(first);
  }
  if constexpr (kVectors > 1) {
    for_each_segment<kVectors / 2>(width, visitor, first);
  }
}

// The token's factors for reading the state before it has decayed.
struct alignas(kCacheLine) Readers {
  float erase[DELTARULE_MAX_HEAD_DIM];
  float query[DELTARULE_MAX_HEAD_DIM];
  float query_dot_key;

  Readers(const Token& token, int keys) {
    Floats overlap{};
    for (int channel = 0; channel < keys; channel += kLanes) {
      const Floats decay = load(token.decay + channel);
      store(erase + channel, decay * load(token.erase + channel));
      store(query + channel, decay * load(token.query + channel));
      overlap = multiply_add(load(token.query + channel), load(token.key + channel), overlap);
    }
    query_dot_key = sum(overlap);
  }
};

template <typename Element, bool kClamps>
class Stepper {
 public:
  Stepper(const Step& step, const Readers& readers)
      : step_(step), token_(*step.token), readers_(readers) {}

  void step_key_rows() const {
    constexpr int kBlockRows = kWidestSegment * kLanes >= 128 ? 64 : 16;
    alignas(kCacheLine) float updates[DELTARULE_MAX_HEAD_DIM];
    for (int column = 0; column < step_.columns; column += kLanes) {
      store(updates + column, Floats{});
      store(step_.output + column, Floats{});
    }
    for (int key = 0; key < step_.keys; key += kBlockRows) {
      for_each_segment(step_.columns, [&]<int kVectors>(int column) {
        read_key_rows<kVectors>(key, smaller(kBlockRows, step_.keys - key), column, updates);
      });
    }
    for (int column = 0; column < step_.columns; column += kLanes) {
      store(updates + column, finish(column, load(updates + column), load(step_.output + column)));
    }
    // Backwards, since the rows read last are still in the L1 cache.
    for (int key = (step_.keys - 1) / kBlockRows * kBlockRows; key >= 0; key -= kBlockRows) {
      for_each_segment(step_.columns, [&]<int kVectors>(int column) {
        write_key_rows<kVectors>(key, smaller(kBlockRows, step_.keys - key), column, updates);
      });
    }
  }

  void step_value_rows() const {
    for (int column = 0; column < step_.columns; column += kLanes) {
      Floats recalled[kLanes];
      Floats outputs[kLanes];
      for_each_segment(step_.keys, [&]<int kVectors>(int channel) {
        read_value_rows<kVectors>(column, channel, recalled, outputs);
      });
      alignas(kCacheLine) float updates[kLanes];
      store(updates, finish(column, row_sums(recalled), row_sums(outputs)));
      for_each_segment(step_.keys, [&]<int kVectors>(int channel) {
        write_value_rows<kVectors>(column, channel, updates);
      });
    }
  }

 private:
  // A position in the source, and in the target if it is being written.
  struct Cursor {
    const Element* source;
    Element* target;
    int64_t source_stride;
    int64_t target_stride;
    float limit;

    DELTARULE_INLINE void next_row() {
      source += source_stride;
      target += target_stride;
    }
    DELTARULE_INLINE void previous_row() {
      source -= source_stride;
      target -= target_stride;
    }
    DELTARULE_INLINE void write(int64_t offset, Floats decay, Floats key, Floats update) const {
      const Floats state = multiply_add(key, update, decay * load(source + offset));
      store(target + offset,
            kClamps ? at_most(at_least(state, broadcast(-limit)), broadcast(limit)) : state);
    }
  };

  [[nodiscard]] DELTARULE_INLINE Cursor cursor_at(int64_t row, int offset) const {
    const int64_t source_stride = step_.source.row_stride;
    const int64_t target_stride = step_.target.row_stride;
    return {static_cast<const Element*>(step_.source.data) + row * source_stride + offset,
            static_cast<Element*>(step_.target.data) + row * target_stride + offset, source_stride,
            target_stride, step_.state_limit};
  }

  // Stores a vector of the output, and returns u.
  [[nodiscard]] DELTARULE_INLINE Floats finish(int column, Floats recalled, Floats output) const {
    const Floats update = load(step_.value + column) - recalled;
    store(step_.output + column, multiply_add(broadcast(readers_.query_dot_key), update, output));
    if (step_.update != nullptr) {
      store(step_.update + column, update);
    }
    return update;
  }

  template <int kVectors>
  DELTARULE_INLINE void read_key_rows(int first, int rows, int column, float* totals) const {
    Vectors<kVectors> recalled(totals + column);
    Vectors<kVectors> outputs(step_.output + column);
    Cursor cursor = cursor_at(first, column);
    for (int64_t key = first; key < first + rows; ++key, cursor.next_row()) {
      const Floats erase = broadcast(readers_.erase[key]);
      const Floats query = broadcast(readers_.query[key]);
      recalled.for_each([&](int64_t offset, Floats& total) {
        const Floats state = load_once(cursor.source + offset);
        prefetch<4096>(cursor.source, offset);
        total = multiply_add(erase, state, total);
        outputs[offset] = multiply_add(query, state, outputs[offset]);
      });
    }
    recalled.save(totals + column);
    outputs.save(step_.output + column);
  }

  template <int kVectors>
  DELTARULE_INLINE void write_key_rows(int first, int rows, int column, const float* all) const {
    Vectors<kVectors> updates(all + column);
    Cursor cursor = cursor_at(first + rows - 1, column);
    for (int64_t row = first + rows - 1; row >= first; --row, cursor.previous_row()) {
      const Floats decay = broadcast(token_.decay[row]);
      const Floats key = broadcast(token_.key[row]);
      updates.for_each([&](int64_t offset, Floats update) {
        prefetch<-2048>(cursor.target, offset);
        cursor.write(offset, decay, key, update);
      });
    }
  }

  template <int kVectors>
  DELTARULE_INLINE void read_value_rows(int first, int channel, Floats* recalled,
                                        Floats* outputs) const {
    Vectors<kVectors> erases(readers_.erase + channel);
    Vectors<kVectors> queries(readers_.query + channel);
    Cursor cursor = cursor_at(first, channel);
#pragma GCC unroll 1
    for (int row = 0; row < kLanes; ++row, cursor.next_row()) {
      Floats total = channel == 0 ? Floats{} : recalled[row];
      Floats output = channel == 0 ? Floats{} : outputs[row];
      erases.for_each([&](int64_t offset, Floats erase) {
        const Floats state = load_once(cursor.source + offset);
        prefetch<4096>(cursor.target, offset);
        total = multiply_add(erase, state, total);
        output = multiply_add(queries[offset], state, output);
      });
      recalled[row] = total;
      outputs[row] = output;
    }
  }

  template <int kVectors>
  DELTARULE_INLINE void write_value_rows(int first, int channel, const float* updates) const {
    Vectors<kVectors> decays(token_.decay + channel);
    Vectors<kVectors> keys(token_.key + channel);
    Cursor cursor = cursor_at(first, channel);
#pragma GCC unroll 1
    for (int row = 0; row < kLanes; ++row, cursor.next_row()) {
      const Floats update = broadcast(updates[row]);
      decays.for_each([&](int64_t offset, Floats decay) {
        prefetch<8192>(cursor.source, offset);
        cursor.write(offset, decay, keys[offset], update);
      });
    }
  }

  const Step& step_;
  const Token& token_;
  const Readers& readers_;
};

template <typename Element, bool kClamps>
void step_in_layout(const Step& step) {
  const Readers readers(*step.token, step.keys);
  const Stepper<Element, kClamps> stepper(step, readers);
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
