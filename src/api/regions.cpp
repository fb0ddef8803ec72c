#include "api/regions.hpp"

#include <algorithm>
#include <numeric>

#include "api/tensor_checks.hpp"

namespace deltarule::detail {
namespace {

// The byte offsets sum(stride * x), each x from 0 to `last`, with the largest stride first.
class Lattice {
 public:
  void add_axes(const deltarule_tensor& tensor) {
    const int64_t bytes = element_bytes(tensor.dtype);
    add({1, bytes - 1});
    for (int32_t axis = 0; axis < tensor.rank; ++axis) {
      if (tensor.shape[axis] > 1) {
        add({std::abs(tensor.stride[axis]) * bytes, tensor.shape[axis] - 1});
      }
    }
  }

  // Each axis steps over everything that the smaller ones reach, so no offset repeats.
  [[nodiscard]] bool is_nested() const {
    int64_t reach = 0;
    for (size_t index = count_; index-- > 0;) {
      if (terms_[index].stride <= reach) {
        return false;
      }
      reach += terms_[index].stride * terms_[index].last;
    }
    return true;
  }

  // Exact, unless the search runs out of steps; then true. Views of one buffer take a few steps.
  [[nodiscard]] bool may_contain(int64_t offset) {
    merge_equal_strides();
    int steps_left = kSearchSteps;
    return search(0, offset, steps_left);
  }

 private:
  struct Term {
    int64_t stride;
    int64_t last;
  };
  static constexpr int kSearchSteps = 1 << 16;

  void add(Term term) {
    if (term.last == 0) {
      return;
    }
    size_t place = count_++;
    for (; place > 0 && terms_[place - 1].stride < term.stride; --place) {
      terms_[place] = terms_[place - 1];
    }
    terms_[place] = term;
  }

  void merge_equal_strides() {
    size_t kept = 0;
    for (size_t index = 0; index < count_ && terms_[index].stride > 0; ++index) {
      if (kept > 0 && terms_[kept - 1].stride == terms_[index].stride) {
        terms_[kept - 1].last += terms_[index].last;
      } else {
        terms_[kept++] = terms_[index];
      }
    }
    count_ = kept;
  }

  bool search(size_t first, int64_t offset, int& steps_left) const {
    if (first == count_) {
      return offset == 0;
    }
    int64_t inner_reach = 0;
    for (size_t index = first + 1; index < count_; ++index) {
      inner_reach += terms_[index].stride * terms_[index].last;
    }
    const auto [stride, last] = terms_[first];
    for (int64_t step = std::min(last, offset / stride);
         step >= 0 && offset - step * stride <= inner_reach; --step) {
      if (--steps_left < 0 || search(first + 1, offset - step * stride, steps_left)) {
        return true;
      }
    }
    return false;
  }

  std::array<Term, size_t{2} * (DELTARULE_MAX_RANK + 1)> terms_;
  size_t count_ = 0;
};

bool writes(const Region& region) {
  return region.access == Access::kWrite || region.access == Access::kWritePool;
}

bool is_pool(const Region& region) {
  return region.access == Access::kReadPool || region.access == Access::kWritePool;
}

// The pools may hold different numbers of slots.
bool same_pool(const deltarule_tensor& one, const deltarule_tensor& other) {
  if (one.data != other.data || one.dtype != other.dtype || one.rank != other.rank) {
    return false;
  }
  for (int32_t axis = 0; axis < one.rank; ++axis) {
    const bool stepped = one.shape[axis] > 1 && other.shape[axis] > 1;
    if ((axis > 0 && one.shape[axis] != other.shape[axis]) ||
        (stepped && one.stride[axis] != other.stride[axis])) {
      return false;
    }
  }
  return true;
}

// Counting `one` up from its lowest byte and `other` down from its highest, they meet where the two
// offsets add up to the distance between those bytes.
bool may_overlap(const Region& one, const Region& other) {
  Lattice offsets;
  offsets.add_axes(*one.tensor);
  offsets.add_axes(*other.tensor);
  return offsets.may_contain(static_cast<int64_t>(other.end - 1 - one.begin));
}

Status check_pair(const Region& written, const Region& other) {
  const bool pools = is_pool(written) && is_pool(other);
  if ((pools && same_pool(*written.tensor, *other.tensor)) || !may_overlap(written, other)) {
    return {};
  }
  return invalid(
      written.name,
      std::string(pools ? "exactly the view of, or " : "") + "memory apart from " + other.name,
      "an overlap");
}

}  // namespace

void Regions::add(const char* name, const deltarule_tensor& tensor, Access access) {
  if (!present(tensor)) {
    return;
  }
  const int64_t bytes = element_bytes(tensor.dtype);
  auto begin = reinterpret_cast<uintptr_t>(tensor.data);
  uintptr_t end = begin + bytes;
  for (int32_t axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 0) {
      return;
    }
    const int64_t reach = (tensor.shape[axis] - 1) * tensor.stride[axis] * bytes;
    (reach < 0 ? begin : end) += reach;
  }
  regions_.at(count_++) = {name, &tensor, begin, end, access};
}

Status Regions::check_overlap() const {
  for (const Region& written : all()) {
    if (!writes(written)) {
      continue;
    }
    Lattice offsets;
    offsets.add_axes(*written.tensor);
    if (!offsets.is_nested()) {
      return invalid(written.name, "strides that give each element its own memory",
                     "broadcast or overlapping strides");
    }
    for (const Region& other : all()) {
      const bool seen = writes(other) && &other >= &written;
      if (!seen && written.begin < other.end && other.begin < written.end &&
          written.tensor->data != nullptr && other.tensor->data != nullptr) {
        DELTARULE_TRY(check_pair(written, other));
      }
    }
  }
  return {};
}

Status Regions::check_not_null(bool only_indices) const {
  for (const Region& region : all()) {
    const bool counts = !only_indices || region.tensor->dtype >= DELTARULE_I32;
    if (counts && (region.tensor->data == nullptr || region.end < region.begin)) {
      return invalid(region.name, "a pointer to its elements",
                     region.tensor->data == nullptr ? "null" : "one whose span wraps around");
    }
  }
  return {};
}

}  // namespace deltarule::detail
