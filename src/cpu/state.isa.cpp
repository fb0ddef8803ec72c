#include "cpu/state.hpp"

#include <type_traits>

#include "core/rounding.hpp"
#include "cpu/simd/convert.hpp"

namespace deltarule::detail::cpu::DELTARULE_CPU_ISA {
namespace {

template <typename Element>
struct Matrix {
  Element* data;
  int64_t stride;
  const uint32_t* rounding_seed = nullptr;

  [[nodiscard]] Element* at(int64_t row, int column) const { return data + row * stride + column; }

  // What to store for `values`.
  [[nodiscard]] Floats rounded(Floats values) const {
    if (sizeof(Element) == 2 && rounding_seed != nullptr) {
      const uint32_t key = scramble(*rounding_seed);
      for (int lane = 0; lane < kLanes; ++lane) {
        values[lane] = round_stochastically(
            values[lane], std::is_same_v<Element, F16> ? DELTARULE_F16 : DELTARULE_BF16, key);
      }
    }
    return values;
  }
};

template <typename Visitor>
void with_matrix(const StateBlock& block, Visitor visitor) {
  with_elements(block.data, block.dtype, [&]<typename Element>(Element* data) {
    visitor(Matrix<Element>{data, block.row_stride, block.rounding_seed});
  });
}

template <typename From, typename To>
void copy_rows(Matrix<From> source, Matrix<To> target, int rows, int width) {
  const int whole = width / kLanes * kLanes;
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < whole; column += kLanes) {
      store(target.at(row, column), target.rounded(load(source.at(row, column))));
    }
    if (whole < width) {
      store_first(target.at(row, whole),
                  target.rounded(load_first(source.at(row, whole), width - whole)), width - whole);
    }
  }
}

template <typename From, typename To>
void transpose_whole_tile(Matrix<From> source, Matrix<To> target) {
  Floats tile[kLanes];
  DELTARULE_UNROLL
  for (int row = 0; row < kLanes; ++row) {
    tile[row] = load(source.at(row, 0));
  }
  transpose(tile);
  DELTARULE_UNROLL
  for (int row = 0; row < kLanes; ++row) {
    store(target.at(row, 0), target.rounded(tile[row]));
  }
}

// `rows` and `width` are the target's.
template <typename From, typename To>
void copy_transposed(Matrix<From> source, Matrix<To> target, int rows, int width) {
  for (int row = 0; row < rows; row += kLanes) {
    for (int column = 0; column < width; column += kLanes) {
      const Matrix<From> from{source.at(column, row), source.stride};
      const Matrix<To> to{target.at(row, column), target.stride, target.rounding_seed};
      const int tile_rows = smaller(kLanes, rows - row);
      const int tile_width = smaller(kLanes, width - column);
      if (tile_rows == kLanes && tile_width == kLanes) {
        transpose_whole_tile(from, to);
      } else {
        float padded[kLanes * kLanes] = {};
        const Matrix<float> edge{padded, kLanes};
        copy_rows(from, edge, tile_width, tile_rows);
        transpose_whole_tile(edge, edge);
        copy_rows(edge, to, tile_rows, tile_width);
      }
    }
  }
}

}  // namespace

StateBlock StateBlock::from_column(int column) const {
  StateBlock block = *this;
  if (present()) {
    const int64_t offset = rows_are_keys() ? column : column * row_stride;
    block.data = static_cast<char*>(data) + offset * element_bytes(dtype);
  }
  return block;
}

StateBlock pool_block(const Problem& problem, const StateView& pool, int64_t slot,
                      const Work& work) {
  if (slot < 0) {
    return {};
  }
  const StateBlock head{
      static_cast<char*>(pool.data) + pool.offset(slot, work.head) * element_bytes(pool.dtype),
      problem.state_layout == DELTARULE_STATE_KV ? pool.key_stride : pool.value_stride, pool.dtype,
      problem.state_layout, pool.rounding_seed};
  return head.from_column(work.first_column);
}

void copy_state(const StateBlock& source, const StateBlock& target, int keys, int columns) {
  if (!target.present()) {
    return;
  }
  const int rows = target.rows_are_keys() ? keys : columns;
  const int width = target.rows_are_keys() ? columns : keys;
  with_matrix(target, [&](auto to) {
    if (!source.present()) {
      static constexpr float kZeros[DELTARULE_MAX_HEAD_DIM] = {};
      copy_rows(Matrix<const float>{kZeros, 0}, to, rows, width);
      return;
    }
    with_matrix(source, [&](auto from) {
      if (source.layout == target.layout) {
        copy_rows(from, to, rows, width);
      } else {
        copy_transposed(from, to, rows, width);
      }
    });
  });
}

Snapshots::Snapshots(const Problem& problem, const Work& work, int64_t done)
    : problem_(problem), work_(work) {
  skip_to(done);
}

StateBlock Snapshots::token_block(int64_t token) const {
  StateBlock block = pool_block(problem_, problem_.token_states,
                                token_slot(problem_, work_.sequence_index, token), work_);
  if (block.present()) {
    block.data = static_cast<char*>(block.data) +
                 token * problem_.token_state_stride * element_bytes(block.dtype);
  }
  return block;
}

void Snapshots::skip_to(int64_t done) {
  for (; checkpoint_ < problem_.checkpoint_slots.columns; ++checkpoint_) {
    checkpoint_position_ = problem_.checkpoint_positions.at(work_.sequence_index, checkpoint_);
    if (checkpoint_position_ > done &&
        checkpoint_slot(problem_, work_.sequence_index, checkpoint_) >= 0) {
      return;
    }
  }
  checkpoint_position_ = INT64_MAX;
}

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
