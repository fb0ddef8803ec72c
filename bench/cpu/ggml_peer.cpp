// ggml's own GATED_DELTA_NET, as a graph of one node on its CPU back end.
#include <stdexcept>
#include <vector>

#include "contender.hpp"
#include "ggml-cpp.h"
#include "ggml-cpu.h"

namespace deltarule::bench {
namespace {

class Ggml final : public Contender {
 public:
  Ggml(const deltarule_args& args, int threads)
      : context_(ggml_init({size_t{1} << 20, nullptr, true})),
        result_(ggml_gated_delta_net(context_.get(), wrap(args.q), wrap(args.k), wrap(args.v),
                                     wrap(args.g), wrap(args.beta), wrap(args.initial_state), 1)),
        graph_(ggml_new_graph(context_.get())),
        buffer_(ggml_backend_alloc_ctx_tensors_from_buft(context_.get(),
                                                         ggml_backend_cpu_buffer_type())) {
    ggml_build_forward_expand(graph_, result_);
    ggml_threadpool_params options = ggml_threadpool_params_default(threads);
    plan_ = ggml_graph_plan(graph_, threads, ggml_threadpool_new(&options));
    workspace_.resize(plan_.work_size);
    plan_.work_data = workspace_.data();
  }
  ~Ggml() override { ggml_threadpool_free(plan_.threadpool); }

  void run() override {
    if (ggml_graph_compute(graph_, &plan_) != GGML_STATUS_SUCCESS) {
      throw std::runtime_error("ggml failed");
    }
  }
  [[nodiscard]] const void* output() const override { return result_->data; }

 private:
  ggml_tensor* wrap(const deltarule_tensor& tensor) {
    ggml_tensor* wrapped =
        ggml_new_tensor_4d(context_.get(), GGML_TYPE_F32, tensor.rank == 4 ? tensor.shape[3] : 1,
                           tensor.shape[2], tensor.shape[1], tensor.shape[0]);
    wrapped->data = tensor.data;
    return wrapped;
  }

  ggml_context_ptr context_;
  ggml_tensor* result_;
  ggml_cgraph* graph_;
  ggml_backend_buffer_ptr buffer_;
  ggml_cplan plan_{};
  std::vector<uint8_t> workspace_;
};

}  // namespace
}  // namespace deltarule::bench

deltarule::bench::Contender* make_contender(const deltarule_args& args,
                                            const deltarule_context& context) {
  const bool covered = args.q.dtype == DELTARULE_F32 && args.w.dtype == 0;
  return covered ? new deltarule::bench::Ggml(args, context.threads) : nullptr;
}
