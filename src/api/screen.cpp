#include "api/screen.hpp"

#include <algorithm>
#include <cstring>

#include "api/fault_messages.hpp"
#include "core/drafts.hpp"
#include "core/skipped.hpp"
#include "core/slot_uses.hpp"

namespace deltarule::detail {
namespace {

// A call on the host either refuses a fault or has `faults`, so it never fills with NaN.
void zero(const Run& run) {
  const int64_t bytes = element_bytes(run.dtype);
  std::memset(static_cast<char*>(run.data) + run.first * bytes, 0, run.count * bytes);
}

}  // namespace

HostScreen::HostScreen(const Problem& problem, bool reads_log) : problem_(problem) {
  if (!problem.has_indices()) {
    return;
  }
  sequences_.reserve(problem.sequences);
  for (int64_t index = 0; index < problem.sequences; ++index) {
    sequences_.push_back(read_sequence(problem, index));
  }
  if (problem.pools.may_conflict) {
    find_conflicts();
  }
  table_.reserve(problem.sequences + 1);  // never null
  int32_t reach = 0;
  for (int64_t index = 0; index < problem.sequences; ++index) {
    Sequence& sequence = sequences_[index];
    const Claim claim = claim_of(problem, index);
    add_faults(sequence, claim.end > 0 && claim.begin < reach ? kOverlappingRows : 0U);
    add_faults(sequence, reads_log ? log_faults(problem, sequence, index) : 0);
    reach = std::max(reach, claim.end);
    table_.push_back(entry_of(sequence));
  }
  problem_.screened = table_.data();
}

void HostScreen::find_conflicts() {
  struct Use {
    int64_t place;  // the pool and the slot
    int32_t sequence;
    bool writes;
  };
  std::pmr::vector<Use> uses(&memory_);
  uses.reserve(problem_.sequences);
  for (int32_t index = 0; index < problem_.sequences; ++index) {
    for (int32_t column = 0; column < problem_.pools.columns; ++column) {
      if (const SlotUse use = slot_use(problem_, sequences_[index], index, column); use.slot >= 0) {
        uses.push_back({use.slot * kStateRoles + problem_.pools.id(use.role), index, use.writes});
      }
    }
  }
  std::ranges::sort(uses, {}, &Use::place);
  for (auto first = uses.begin(), last = first; first != uses.end(); first = last) {
    last =
        std::find_if(first, uses.end(), [&](const Use& use) { return use.place != first->place; });
    const auto is_another = [&](const Use& use) { return use.sequence != first->sequence; };
    if (std::any_of(first, last, is_another) && std::ranges::any_of(first, last, &Use::writes)) {
      std::for_each(first, last,
                    [&](const Use& use) { add_faults(sequences_[use.sequence], kSlotConflict); });
    }
  }
}

Status HostScreen::check() const {
  const auto faulty = std::ranges::find_if(sequences_, &Sequence::faults);
  return faulty == sequences_.end() || problem_.faults != nullptr
             ? Status{}
             : describe_fault(problem_, faulty - sequences_.begin(), faulty->faults);
}

void HostScreen::report() const {
  uint32_t faults = 0;
  for (const Sequence& sequence : sequences_) {
    faults |= sequence.faults;
  }
  if (faults != 0) {
    __atomic_fetch_or(problem_.faults, public_faults(faults), __ATOMIC_RELAXED);
  }
}

template <typename Visit>
void HostScreen::for_unclaimed_rows(const Visit& visit) const {
  if (!problem_.cu_seqlens.present()) {
    return;
  }
  int64_t done = 0;
  for (const Sequence& sequence : sequences_) {
    if (sequence.length > 0) {
      visit(done, sequence.first_row);
      done = sequence.first_row + sequence.length;
    }
  }
  visit(done, problem_.tokens);
}

void HostScreen::fill_results() const {
  for_unclaimed_rows([&](int64_t begin, int64_t end) {
    for_rows(problem_, problem_.out, problem_.value_dim, begin, end, {}, zero);
  });
  for (int64_t index = 0; index < std::ssize(sequences_); ++index) {
    for (int32_t head = 0; sequences_[index].skipped && head < problem_.value_heads; ++head) {
      for_skipped_head(problem_, sequences_[index], index, head, {}, zero);
    }
  }
  report();
}

void HostScreen::fill_gradients(const Gradients& gradients, const LayerGradients& layer) const {
  for_unclaimed_rows([&](int64_t begin, int64_t end) {
    for_row_gradients(problem_, gradients, begin, end, {}, zero);
    for_rows(problem_, layer.norm_gate, problem_.value_dim, begin, end, {}, zero);
  });
  for (int64_t index = 0; index < std::ssize(sequences_); ++index) {
    if (sequences_[index].skipped) {
      for_faulty_gradients(problem_, gradients, index, zero);
    }
  }
  report();
}

}  // namespace deltarule::detail
