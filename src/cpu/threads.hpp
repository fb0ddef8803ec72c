// Runs work on OpenMP's threads or on the caller's pool.
#pragma once

#include <cstdint>

#include "core/host_device.hpp"
#include "deltarule/deltarule.h"

namespace deltarule::detail::cpu {

// The threads that a call may use: at least 1.
int32_t thread_count(const deltarule_context& context);
// The same, but no more than one for each item.
int32_t workers_for(int64_t items, const deltarule_context& context);

// A decaying state passes through the denormals, which some chips handle a hundred times slower.
enum class Denormals : uint8_t { kFlushed, kKept };

void run_workers(const deltarule_context& context, int32_t workers, Denormals denormals,
                 void (*task)(void* task_data, int32_t worker), void* task_data);

// Calls body(worker) once for each worker in [0, workers). Workers may run one after another, so
// none may wait for another, and none may throw.
template <typename Body>
void parallel(const deltarule_context& context, int32_t workers, Body body,
              Denormals denormals = Denormals::kFlushed) {
  run_workers(
      context, workers, denormals,
      [](void* data, int32_t worker) { (*static_cast<Body*>(data))(worker); }, &body);
}

struct Range {
  int64_t begin = 0;
  int64_t end = 0;
};

// One of `parts` nearly equal pieces of [0, count).
DELTARULE_SHARED Range share_of(int64_t count, int64_t part, int64_t parts) {
  return {count * part / parts, count * (part + 1) / parts};
}

}  // namespace deltarule::detail::cpu
