// The signatures of ik_llama.cpp's launchers.
#include <string>

#include "../common/drop_in.hpp"
#include "delta_net.hpp"
#include "deltarule/drop_ins.h"

namespace adapters = deltarule::adapters;
namespace ik = deltarule::adapters::ik;

namespace {

// `operands.out` holds the output, then the final state or every token's.
void run_into_dst(const ik::Sizes& sizes, ik::Operands operands, ik::RowStrides v,
                  int save_all_states, const deltarule_context* context) {
  operands.state_out = adapters::advanced(operands.out, sizes.out_floats());
  deltarule_args args = ik::gdn(sizes, operands, v);
  if (save_all_states != 0) {
    args.token_states =
        ik::token_states(sizes, operands.state_out, sizes.tokens, sizes.state_floats());
    args.final_state = {};
  }
  adapters::run_drop_in({&args, 1}, context);
}

size_t floats_in(const char* name, size_t bytes) {
  if (bytes % sizeof(float) != 0) {
    adapters::refuse(name, "strides in bytes, so multiples of 4", std::to_string(bytes));
  }
  return bytes / sizeof(float);
}

size_t floats_in(const char* name, const size_t* bytes, int axis) {
  if (bytes == nullptr) {
    adapters::refuse(name, "four strides", "null");
  }
  return floats_in(name, bytes[axis]);
}

}  // namespace

deltarule_status deltarule_ik_gdn_f32(const float* q, const float* k, const float* v,
                                      const float* g, const float* beta, const float* state_in,
                                      float* dst, float* state_out, float* saved_states,
                                      int64_t head_dim, int64_t n_tokens, int64_t n_heads,
                                      int64_t gqa_ratio, int repeat_type, int64_t n_seqs,
                                      size_t vnb1, size_t vnb2, size_t vnb3, int device_id,
                                      int /*cc*/, void* stream) {
  return adapters::status_of([&] {
    const ik::Sizes sizes(head_dim, n_tokens, n_heads, gqa_ratio, repeat_type, n_seqs);
    const deltarule_context context = deltarule::cuda_context(device_id, stream);
    ik::run(sizes, ik::gdn(sizes, {q, k, v, g, beta, state_in, dst, state_out}, {vnb1, vnb2, vnb3}),
            {saved_states, sizes.state_floats()}, &context);
  });
}

deltarule_status deltarule_ik_kda_f32(const float* q, const float* k, const float* v,
                                      const float* g, const float* beta, const float* state_in,
                                      float* dst, float* state_out, float* saved_states,
                                      int32_t head_dim, int32_t n_tokens, int32_t n_heads,
                                      int32_t gqa_ratio, int32_t repeat_type, int32_t n_seqs,
                                      size_t vnb1, size_t vnb2, size_t vnb3, size_t gnb0,
                                      size_t gnb1, size_t gnb2, size_t gnb3, size_t bnb1,
                                      size_t bnb2, size_t bnb3, void* stream) {
  return adapters::status_of([&] {
    const ik::Sizes sizes(head_dim, n_tokens, n_heads, gqa_ratio, repeat_type, n_seqs);
    const deltarule_context context = adapters::current_gpu(stream);
    ik::run(sizes,
            ik::kda(sizes, {q, k, v, g, beta, state_in, dst, state_out}, {vnb1, vnb2, vnb3},
                    {gnb0, gnb1, gnb2, gnb3}, {bnb1, bnb2, bnb3}),
            {saved_states, sizes.state_floats()}, &context);
  });
}

deltarule_status deltarule_ik_gdn_f32_cpu(int head_dim, int n_heads, int gqa_ratio, int repeat_type,
                                          int n_tokens, int n_seqs, size_t vnb1, size_t vnb2,
                                          size_t vnb3, const float* q, const float* k,
                                          const float* v, const float* g, const float* beta,
                                          const float* state_in, float* out, float* state_out,
                                          float* saved_states, int state_step_stride, int ith,
                                          int nth) {
  return adapters::status_of([&] {
    const ik::Sizes sizes(head_dim, n_tokens, n_heads, gqa_ratio, repeat_type, n_seqs);
    ik::run_share(sizes,
                  ik::gdn(sizes, {q, k, v, g, beta, state_in, out, state_out}, {vnb1, vnb2, vnb3}),
                  {saved_states, state_step_stride}, ith, nth);
  });
}

deltarule_status deltarule_ik_kda_f32_cpu(int head_dim, int n_heads, int gqa_ratio, int repeat_type,
                                          int n_tokens, int n_seqs, size_t vnb1, size_t vnb2,
                                          size_t vnb3, const size_t gnb[4], const size_t bnb[4],
                                          const float* q, const float* k, const float* v,
                                          const float* g, const float* beta, const float* state_in,
                                          float* out, float* state_out, float* saved_states,
                                          int state_step_stride, int ith, int nth) {
  return adapters::status_of([&] {
    const ik::Sizes sizes(head_dim, n_tokens, n_heads, gqa_ratio, repeat_type, n_seqs);
    const auto g_stride = [&](int axis) { return floats_in("gnb", gnb, axis); };
    const auto beta_stride = [&](int axis) { return floats_in("bnb", bnb, axis); };
    ik::run_share(
        sizes,
        ik::kda(sizes, {q, k, v, g, beta, state_in, out, state_out},
                {floats_in("vnb1", vnb1), floats_in("vnb2", vnb2), floats_in("vnb3", vnb3)},
                {g_stride(0), g_stride(1), g_stride(2), g_stride(3)},
                {beta_stride(1), beta_stride(2), beta_stride(3)}),
        {saved_states, state_step_stride}, ith, nth);
  });
}

deltarule_status deltarule_ik_delta_net_f32(const float* q, const float* k, const float* v,
                                            const float* g, const float* beta,
                                            const float* state_in, float* dst, int64_t head_dim,
                                            int64_t n_tokens, int64_t n_heads, int64_t gqa_ratio,
                                            int repeat_type, int64_t n_seqs, int save_all_states,
                                            size_t vnb1, size_t vnb2, size_t vnb3, int device_id,
                                            int /*cc*/, void* stream) {
  return adapters::status_of([&] {
    const deltarule_context context = deltarule::cuda_context(device_id, stream);
    run_into_dst({head_dim, n_tokens, n_heads, gqa_ratio, repeat_type, n_seqs},
                 {q, k, v, g, beta, state_in, dst, nullptr}, {vnb1, vnb2, vnb3}, save_all_states,
                 &context);
  });
}

deltarule_status deltarule_ik_delta_net_f32_cpu(const float* q, const float* k, const float* v,
                                                const float* g, const float* beta,
                                                const float* state_in, float* dst, int64_t head_dim,
                                                int64_t n_tokens, int64_t n_heads,
                                                int64_t gqa_ratio, int repeat_type, int64_t n_seqs,
                                                int save_all_states, size_t vnb1, size_t vnb2,
                                                size_t vnb3, const deltarule_context* context) {
  return adapters::status_of([&] {
    if (context != nullptr && context->device == DELTARULE_CUDA) {
      adapters::refuse("context.device", "the CPU", "CUDA");
    }
    run_into_dst({head_dim, n_tokens, n_heads, gqa_ratio, repeat_type, n_seqs},
                 {q, k, v, g, beta, state_in, dst, nullptr}, {vnb1, vnb2, vnb3}, save_all_states,
                 context);
  });
}
