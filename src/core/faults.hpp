// What can be wrong with one sequence's index data.
#pragma once

#include <cstdint>

#include "core/host_device.hpp"
#include "deltarule/deltarule.h"

namespace deltarule::detail {

// Bits. They are finer than deltarule_fault, so that a message can name the argument.
enum Fault : uint32_t {  // NOLINT(performance-enum-size): ORed into words
  kBadOffsets = 1U << 0,
  kOverlappingRows = 1U << 1,  // with an earlier sequence
  kBadReadSlot = 1U << 2,
  kBadWriteSlot = 1U << 3,
  kBadTokenSlot = 1U << 4,
  kBadCheckpointSlot = 1U << 5,
  kSlotConflict = 1U << 6,
  kBadCheckpointPosition = 1U << 7,
  kTooManyTokenStates = 1U << 8,
  kTreeTooLarge = 1U << 9,
  kBadParent = 1U << 10,
  kBadAccepted = 1U << 11,
  kAcceptsPartOfPrompt = 1U << 12,
  kBadLog = 1U << 13,
};

DELTARULE_SHARED constexpr int32_t public_faults(uint32_t faults) {
  constexpr uint32_t kSlots =
      kBadReadSlot | kBadWriteSlot | kBadTokenSlot | kBadCheckpointSlot | kSlotConflict;
  constexpr uint32_t kDrafts = kTooManyTokenStates | kTreeTooLarge | kBadParent | kBadLog;
  return ((faults & (kBadOffsets | kOverlappingRows)) != 0 ? DELTARULE_FAULT_CU_SEQLENS : 0) |
         ((faults & kSlots) != 0 ? DELTARULE_FAULT_SLOT : 0) |
         ((faults & (kBadAccepted | kAcceptsPartOfPrompt)) != 0 ? DELTARULE_FAULT_ACCEPTED : 0) |
         ((faults & kBadCheckpointPosition) != 0 ? DELTARULE_FAULT_CHECKPOINT : 0) |
         ((faults & kDrafts) != 0 ? DELTARULE_FAULT_DRAFTS : 0);
}

// What a GPU kernel leaves in host memory for the next call to find: one store, never zero.
struct alignas(8) Alarm {
  uint32_t faults;
  int32_t sequence;
};

}  // namespace deltarule::detail
