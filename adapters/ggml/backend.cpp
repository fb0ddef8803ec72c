// Registers an accelerator device that works in host memory and takes one op.
#include <atomic>
#include <cstdint>
#include <new>
#include <string_view>

#include "deltarule/deltarule.hpp"
#include "ggml-backend-impl.h"
#include "ggml-impl.h"
#include "operation.hpp"

namespace deltarule::ggml {
namespace {

constexpr const char* kName = "deltarule";
constexpr const char* kDescription = "The gated delta rule on the CPU";

std::atomic<uint64_t> computed_ops = 0;

struct Backend {
  ggml_backend handle{};
  int threads = GGML_DEFAULT_N_THREADS;
};

Backend& backend_of(ggml_backend_t handle) { return *static_cast<Backend*>(handle->context); }

bool only_renames(const ggml_tensor& node) {
  return node.op == GGML_OP_NONE || node.op == GGML_OP_VIEW || node.op == GGML_OP_RESHAPE ||
         node.op == GGML_OP_PERMUTE || node.op == GGML_OP_TRANSPOSE;
}

bool supports(const ggml_tensor& node) {
  return node.op == GGML_OP_GATED_DELTA_NET &&
         Operation(node, snapshots_in(node)).plan(cpu_context()).has_value();
}

ggml_status compute(ggml_backend_t handle, ggml_cgraph* graph) try {
  const deltarule_context context = cpu_context(backend_of(handle).threads);
  for (int index = 0; index < graph->n_nodes; ++index) {
    const ggml_tensor& node = *graph->nodes[index];
    if (only_renames(node) || ggml_is_empty(&node) ||
        (node.flags & GGML_TENSOR_FLAG_COMPUTE) == 0) {
      continue;
    }
    const Operation operation(node, snapshots_in(node));
    if (!operation.plan(context)) {
      GGML_LOG_ERROR("deltarule: cannot compute %s (%s)\n", node.name, ggml_op_desc(&node));
      return GGML_STATUS_FAILED;
    }
    if (operation.run(context) != DELTARULE_OK) {
      GGML_LOG_ERROR("deltarule: %s\n", deltarule_last_error());
      return GGML_STATUS_FAILED;
    }
    ++computed_ops;
  }
  return GGML_STATUS_SUCCESS;
} catch (const std::bad_alloc&) {
  return GGML_STATUS_ALLOC_FAILED;
}

ggml_backend_t create_backend(ggml_backend_dev_t device, const char* /*parameters*/) {
  static ggml_guid guid = {0x7c, 0x1e, 0x5b, 0xd4, 0x29, 0x83, 0x4f, 0x06,
                           0xa1, 0x6d, 0xe8, 0x37, 0x90, 0xc2, 0x4a, 0xf5};
  auto* backend = new (std::nothrow) Backend;
  if (backend == nullptr) {
    return nullptr;
  }
  ggml_backend& handle = backend->handle;
  handle.guid = &guid;
  handle.device = device;
  handle.context = backend;
  handle.iface.get_name = [](ggml_backend_t) { return kName; };
  handle.iface.free = [](ggml_backend_t freed) { delete &backend_of(freed); };
  handle.iface.graph_compute = compute;
  return &handle;
}

ggml_backend_device describe_device(ggml_backend_reg_t registry) {
  ggml_backend_device device{};
  device.reg = registry;
  ggml_backend_device_i& methods = device.iface;
  methods.get_name = [](ggml_backend_dev_t) { return kName; };
  methods.get_description = [](ggml_backend_dev_t) { return kDescription; };
  methods.get_memory = [](ggml_backend_dev_t, size_t* free, size_t* total) { *free = *total = 0; };
  methods.get_type = [](ggml_backend_dev_t) { return GGML_BACKEND_DEVICE_TYPE_ACCEL; };
  methods.get_props = [](ggml_backend_dev_t, ggml_backend_dev_props* properties) {
    *properties = {};
    properties->name = kName;
    properties->description = kDescription;
    properties->type = GGML_BACKEND_DEVICE_TYPE_ACCEL;
  };
  methods.init_backend = create_backend;
  methods.get_buffer_type = [](ggml_backend_dev_t) { return ggml_backend_cpu_buffer_type(); };
  methods.supports_op = [](ggml_backend_dev_t, const ggml_tensor* node) {
    return only_renames(*node) || supports(*node);
  };
  methods.supports_buft = [](ggml_backend_dev_t, ggml_backend_buffer_type_t type) {
    return ggml_backend_buft_is_host(type);
  };
  return device;
}

void set_threads(ggml_backend_t handle, int threads) { backend_of(handle).threads = threads; }
uint64_t op_count() { return computed_ops; }

void* find_function(ggml_backend_reg_t /*registry*/, const char* name) {
  if (std::string_view(name) == "ggml_backend_set_n_threads") {
    return reinterpret_cast<void*>(set_threads);
  }
  if (std::string_view(name) == "ggml_backend_deltarule_op_count") {
    return reinterpret_cast<void*>(op_count);
  }
  return nullptr;
}

ggml_backend_reg describe_registry() {
  ggml_backend_reg registry{};
  registry.api_version = GGML_BACKEND_API_VERSION;
  registry.iface.get_name = [](ggml_backend_reg_t) { return kName; };
  registry.iface.get_device_count = [](ggml_backend_reg_t) { return size_t{1}; };
  registry.iface.get_device = [](ggml_backend_reg_t owner, size_t) {
    static ggml_backend_device device = describe_device(owner);
    return &device;
  };
  registry.iface.get_proc_address = find_function;
  return registry;
}

// Ops are renumbered even between commits of one version.
bool matches_loaded_ggml() {
  return std::string_view(ggml_version()) == DELTARULE_GGML_VERSION &&
         std::string_view(ggml_op_name(GGML_OP_GATED_DELTA_NET)) == "GATED_DELTA_NET";
}

// Without OpenMP, ggml's own threads would spin on the cores that ours need.
bool cpu_backend_uses_openmp() {
  ggml_backend_reg_t cpu = ggml_backend_reg_by_name("CPU");
  void* found = cpu == nullptr
                    ? nullptr
                    : ggml_backend_reg_get_proc_address(cpu, "ggml_backend_get_features");
  if (found == nullptr) {
    return false;
  }
  for (const ggml_backend_feature* feature =
           reinterpret_cast<ggml_backend_get_features_t>(found)(cpu);
       feature->name != nullptr; ++feature) {
    if (std::string_view(feature->name) == "OPENMP") {
      return true;
    }
  }
  return false;
}

}  // namespace
}  // namespace deltarule::ggml

extern "C" DELTARULE_API ggml_backend_reg_t ggml_backend_init() {
  if (!deltarule::ggml::matches_loaded_ggml()) {
    GGML_LOG_ERROR("deltarule: built for a tree of ggml %s, not for this ggml %s: rebuild it\n",
                   DELTARULE_GGML_VERSION, ggml_version());
    return nullptr;
  }
  if (!deltarule::ggml::cpu_backend_uses_openmp()) {
    GGML_LOG_ERROR("deltarule: load ggml's CPU back end first, built with GGML_OPENMP=ON\n");
    return nullptr;
  }
  static ggml_backend_reg registry = deltarule::ggml::describe_registry();
  return &registry;
}
