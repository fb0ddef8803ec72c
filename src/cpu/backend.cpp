#include "cpu/backend.hpp"

#include <algorithm>
#include <atomic>
#include <memory>
#include <string>

#include "core/stages.hpp"
#include "cpu/schedule.hpp"
#include "cpu/threads.hpp"
#include "cpu/work.hpp"

namespace deltarule::detail::cpu {
namespace {

struct InstructionSet {
  deltarule_isa isa;
  const char* recurrent_name;
  const char* chunked_name;
};

// Best first.
constexpr InstructionSet kInstructionSets[] = {
#if defined(__x86_64__)
    {DELTARULE_ISA_AVX512, "avx512_recurrent", "avx512_chunked"},
    {DELTARULE_ISA_AVX2, "avx2_recurrent", "avx2_chunked"},
    {DELTARULE_ISA_BASELINE, "sse2_recurrent", "sse2_chunked"},
#elif defined(__aarch64__)
    {DELTARULE_ISA_BASELINE, "neon_recurrent", "neon_chunked"},
#else
    {DELTARULE_ISA_BASELINE, "generic_recurrent", "generic_chunked"},
#endif
};

// The chunked kernel runs a sequence shorter than a chunk exactly as the recurrent one does.
deltarule_algorithm automatic_algorithm(const Problem& problem) {
  const bool looks_like_decode =
      problem.cu_seqlens.present() && problem.tokens <= problem.sequences && !problem.invariant;
  const bool only_drafts = problem.serving.logs_or_branches() && !may_outgrow_log(problem);
  return problem.tokens < kChunkTokens || looks_like_decode || only_drafts ||
                 problem.token_states.present()
             ? DELTARULE_ALGORITHM_RECURRENT
             : DELTARULE_ALGORITHM_CHUNKED;
}

}  // namespace

bool supports(deltarule_isa isa) {
#ifdef __x86_64__
  // Every chip with AVX2 and FMA also has F16C.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (isa == DELTARULE_ISA_AVX2) {
    return avx2;
  }
  if (isa == DELTARULE_ISA_AVX512) {
    return avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  }
#endif
  return isa == DELTARULE_ISA_BEST || isa == DELTARULE_ISA_BASELINE;
}

Status choose(const Problem& problem, deltarule_algorithm algorithm, deltarule_isa isa,
              Choice& choice) {
  if (!supports(isa)) {
    return {DELTARULE_UNSUPPORTED,
            "isa: this CPU cannot run instruction set " + std::to_string(isa)};
  }
  const InstructionSet& set = *std::ranges::find_if(kInstructionSets, [isa](const auto& candidate) {
    return isa == DELTARULE_ISA_BEST ? supports(candidate.isa) : candidate.isa == isa;
  });
  choice.isa = set.isa;
  choice.algorithm =
      algorithm == DELTARULE_ALGORITHM_AUTO ? automatic_algorithm(problem) : algorithm;
  choice.name =
      choice.algorithm == DELTARULE_ALGORITHM_CHUNKED ? set.chunked_name : set.recurrent_name;
  return {};
}

Status forward(const Problem& problem, const Choice& choice, const deltarule_context& context) {
  const Schedule schedule(problem, choice.algorithm, thread_count(context));
  size_t scratch_lines = 0;
  std::unique_ptr<CacheLine[]> scratch;
  if (schedule.long_work_count() > 0) {
    scratch_lines =
        ceil_div(DELTARULE_CPU_SELECT(choice.isa, chunked_scratch_bytes)(
                     problem.key_dim, schedule.long_work_columns(), schedule.long_work_heads()),
                 sizeof(CacheLine));
    scratch = std::make_unique_for_overwrite<CacheLine[]>(scratch_lines * schedule.workers());
  }
  std::atomic<int64_t> next_long_work = 0;
  parallel(context, schedule.workers(), [&](int32_t worker) {
    // Fixed runs, so that a thread finds the same states in its cache from call to call, and reads
    // neighbouring heads in order.
    const Range share = share_of(schedule.short_work_count(), worker, schedule.workers());
    DELTARULE_CPU_SELECT(choice.isa, run_recurrent)(problem, schedule, share);
    if (schedule.long_work_count() == 0) {
      return;
    }
    const auto run = DELTARULE_CPU_SELECT(choice.isa, run_chunked);
    for (int64_t index = next_long_work++; index < schedule.long_work_count();
         index = next_long_work++) {
      run(problem, schedule.long_work(index), &scratch[worker * scratch_lines]);
    }
  });
  return {};
}

}  // namespace deltarule::detail::cpu
