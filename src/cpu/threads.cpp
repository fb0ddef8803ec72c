#include "cpu/threads.hpp"

#include <algorithm>

#include "cpu/fork.hpp"

#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace deltarule::detail::cpu {
namespace {

#if defined(__x86_64__)
constexpr uint64_t kKernelMode = 0x9FC0;  // MXCSR: FTZ, DAZ, round to nearest, no traps
uint64_t float_mode() { return _mm_getcsr(); }
void set_float_mode(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
constexpr uint64_t kKernelMode = uint64_t{1} << 24;  // FPCR: FZ, round to nearest, no traps
uint64_t float_mode() {
  uint64_t mode = 0;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
constexpr uint64_t kKernelMode = 0;
uint64_t float_mode() { return 0; }
void set_float_mode(uint64_t /*mode*/) {}
#endif

struct Task {
  void (*function)(void*, int32_t);
  void* data;
  Denormals denormals;
};

void run_in_float_mode(void* task_data, int32_t worker) {
  const auto& task = *static_cast<const Task*>(task_data);
  const uint64_t callers_mode = float_mode();
  set_float_mode(task.denormals == Denormals::kFlushed ? kKernelMode : callers_mode);
  task.function(task.data, worker);
  set_float_mode(callers_mode);
}

#ifdef _OPENMP
void run_on_openmp(const deltarule_context& context, int32_t workers, Task& task) {
  // More threads than processors cannot help, and OpenMP ends the process if one fails to start.
  static const int32_t processors = omp_get_num_procs();
  // Always the whole team: OpenMP ends the spare threads of a smaller one, then starts new ones.
  const int32_t team = std::min(thread_count(context), std::max(processors, omp_get_max_threads()));
  const auto run_team = [&] {
#pragma omp parallel for num_threads(team) schedule(static, 1)
    for (int32_t worker = 0; worker < workers; ++worker) {
      run_in_float_mode(&task, worker);
    }
  };
  if (may_have_lost_its_team()) {
    run_on_new_thread(run_team);
  } else {
    run_team();
  }
}
#endif

}  // namespace

int32_t workers_for(int64_t items, const deltarule_context& context) {
  return static_cast<int32_t>(std::clamp<int64_t>(items, 1, thread_count(context)));
}

int32_t thread_count(const deltarule_context& context) {
  if (context.threads > 0) {
    constexpr int32_t kMostThreads = 1024;  // each may have its own scratch memory
    return std::min(context.threads, kMostThreads);
  }
#ifdef _OPENMP
  return omp_get_max_threads();
#else
  return 1;
#endif
}

void run_workers(const deltarule_context& context, int32_t workers, Denormals denormals,
                 void (*task)(void* task_data, int32_t worker), void* task_data) {
  Task wrapped{task, task_data, denormals};
  if (workers > 1 && context.parallel_for != nullptr) {
    context.parallel_for(context.pool, workers, run_in_float_mode, &wrapped);
    return;
  }
#ifdef _OPENMP
  if (workers > 1) {
    run_on_openmp(context, workers, wrapped);
    return;
  }
#endif
  for (int32_t worker = 0; worker < workers; ++worker) {
    run_in_float_mode(&wrapped, worker);
  }
}

}  // namespace deltarule::detail::cpu
