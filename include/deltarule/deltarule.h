/* deltarule: the gated delta rule on CPUs and NVIDIA GPUs.
 *
 * Each sequence and value head has a state S of K rows and V columns. For each token:
 *
 *     S = Diag(exp(g)) S
 *     u = w * v - S^T (beta * k)
 *     S = S + k u^T
 *     out = scale * S^T q
 *
 * Zero-fill a struct, set its `struct_size`, then the fields that you need: zero is always the
 * default. Later releases only append fields, and accept the shorter structs of earlier ones.
 */
#ifndef DELTARULE_DELTARULE_H
#define DELTARULE_DELTARULE_H

#include <stddef.h>
#include <stdint.h>

#define DELTARULE_VERSION_MAJOR 0
#define DELTARULE_VERSION_MINOR 1
#define DELTARULE_VERSION_PATCH 0

#define DELTARULE_API __attribute__((visibility("default")))

#define DELTARULE_MAX_RANK 5
#define DELTARULE_MAX_HEAD_DIM 512
#define DELTARULE_MAX_SEQUENCES 4194304

#ifdef __cplusplus
extern "C" {
#endif

typedef enum deltarule_status {
  DELTARULE_OK = 0,
  DELTARULE_INVALID_VALUE = 1, /* a shape, stride, size, option or overlap */
  DELTARULE_INVALID_TYPE = 2,
  DELTARULE_UNSUPPORTED = 3, /* valid, but this build or device cannot run it */
  DELTARULE_OUT_OF_MEMORY = 4,
  DELTARULE_DEVICE_ERROR = 5,
  DELTARULE_EARLIER_FAULT = 6 /* see deltarule_watch_faults() */
} deltarule_status;

/* Faults in index data. None changes the sequence's stored state, and a padding entry has none.
 * A CPU call refuses them. On a GPU, the sequence's results are NaN. With `deltarule_args.faults`,
 * on either device, its results are zero and the bit is set there. */
typedef enum deltarule_fault {
  DELTARULE_FAULT_CU_SEQLENS = 1, /* negative, falling, or past the last row */
  DELTARULE_FAULT_SLOT = 2,     /* past the pool, or written by one sequence and used by another */
  DELTARULE_FAULT_ACCEPTED = 4, /* below 1 or past the drafts */
  DELTARULE_FAULT_CHECKPOINT = 8, /* positions not rising, or past the sequence */
  DELTARULE_FAULT_DRAFTS = 16     /* too many drafts, a bad parent, or another layout's log */
} deltarule_fault;

typedef enum deltarule_dtype {
  DELTARULE_F32 = 1,
  DELTARULE_BF16 = 2,
  DELTARULE_F16 = 3,
  DELTARULE_F64 = 4, /* DELTARULE_ALGORITHM_REFERENCE only */
  DELTARULE_I32 = 5,
  DELTARULE_I64 = 6,
  DELTARULE_U8 = 7
} deltarule_dtype;

/* A strided view. `dtype == 0` means absent. Strides count elements; 0 broadcasts an input. Channel
 * axes (K, V) are contiguous. Pointers need only their element's alignment. */
typedef struct deltarule_tensor {
  void* data;
  int32_t dtype; /* deltarule_dtype */
  int32_t rank;
  int64_t shape[DELTARULE_MAX_RANK];
  int64_t stride[DELTARULE_MAX_RANK];
} deltarule_tensor;

typedef enum deltarule_head_mapping {
  DELTARULE_HEADS_GROUPED = 0, /* value head h reads q/k head h / (HV / H) */
  DELTARULE_HEADS_TILED = 1    /* value head h reads q/k head h % H */
} deltarule_head_mapping;

typedef enum deltarule_state_layout {
  DELTARULE_STATE_KV = 0, /* the last two axes of every state are [K, V] */
  DELTARULE_STATE_VK = 1
} deltarule_state_layout;

typedef enum deltarule_gate_activation {
  DELTARULE_GATE_LOG_DECAY = 0, /* g is the log decay */
  DELTARULE_GATE_SOFTPLUS = 1,  /* -exp(a_log) * softplus(g + dt_bias) */
  DELTARULE_GATE_BOUNDED = 2    /* gate_lower_bound * sigmoid(exp(a_log) * (g + dt_bias)) */
} deltarule_gate_activation;

/* Applies to `beta`, and so to the write gate when `w` is absent. */
typedef enum deltarule_beta_activation {
  DELTARULE_BETA_IDENTITY = 0,
  DELTARULE_BETA_SIGMOID = 1,
  DELTARULE_BETA_DOUBLE_SIGMOID = 2
} deltarule_beta_activation;

typedef enum deltarule_algorithm {
  DELTARULE_ALGORITHM_AUTO = 0,
  DELTARULE_ALGORITHM_RECURRENT = 1,
  DELTARULE_ALGORITHM_CHUNKED = 2,
  DELTARULE_ALGORITHM_REFERENCE = 3 /* the float64 token loop; CPU only */
} deltarule_algorithm;

typedef enum deltarule_flag {
  DELTARULE_L2_NORM_QK = 1,       /* q and k become x / sqrt(sum(x * x) + 1e-6) */
  DELTARULE_HAS_SCALE = 2,        /* use `scale`, not 1 / sqrt(K) */
  DELTARULE_HAS_PADDING_SLOT = 4, /* `padding_slot` pads, as negative slots always do */
  DELTARULE_HAS_GATE_CAP = 8,     /* the log decay becomes min(g, gate_cap) */
  DELTARULE_HAS_STATE_LIMIT = 16, /* S is clamped to +-state_limit after each token's output */
  DELTARULE_INVARIANT = 32,       /* a sequence's bits do not depend on the rest of its batch */
  DELTARULE_KNOWN_POINTERS = 64,  /* CUDA: do not ask the driver where each tensor lies */
  DELTARULE_SINGLE_DECAY = 128 /* only each sequence's first token decays: DeltaProduct's decode */
} deltarule_flag;

struct deltarule_drafts; /* serving.h */
struct deltarule_layer;  /* serving.h */

/* B batch, T tokens, H q/k heads, HV value heads, N sequences. HG is H or HV, per tensor. */
typedef struct deltarule_args {
  uint32_t struct_size;
  uint32_t flags; /* deltarule_flag bits */

  deltarule_tensor q;    /* [B, T, H, K]; f32, bf16 or f16 */
  deltarule_tensor k;    /* [B, T, H, K]; q's type */
  deltarule_tensor v;    /* [B, T, HV, V]; q's type */
  deltarule_tensor g;    /* absent (no decay), [B, T, HG] or [B, T, HG, K]; f32 or q's type */
  deltarule_tensor beta; /* absent (1), [B, T, HG] or [B, T, HG, K]; f32 or q's type */
  deltarule_tensor w;    /* [B, T, HG, V] if beta is per channel, else absent (beta) */
  deltarule_tensor out;  /* [B, T, HV, V]; q's type */

  /* [N + 1], i32 or i64: sequence n is rows [cu[n], cu[n + 1]) of a batch with B == 1. Output rows
   * outside every sequence are zero. Absent: N == B sequences of T tokens. */
  deltarule_tensor cu_seqlens;

  /* [N or slots, HV, K, V] (see `state_layout`), f32, bf16 or f16. They may be the same view.
   * Absent: start from zero; do not store. */
  deltarule_tensor initial_state;
  deltarule_tensor final_state;
  /* [N], i32 or i64. Absent: `read_slots` is n, `write_slots` is `read_slots`. A padding value in
   * either skips the sequence. */
  deltarule_tensor read_slots;
  deltarule_tensor write_slots;
  deltarule_tensor has_initial_state; /* [N], u8, i32 or i64: where 0, start from zero */

  /* The state after every token: [N, D, HV, K, V] with D >= the longest sequence. With
   * `token_slots` [N], the first axis is a pool that they index. With `token_slots` [N, D], it is a
   * pool [slots, HV, K, V], which may be the initial states' own. Padding slots store nothing. */
  deltarule_tensor token_states;
  deltarule_tensor token_slots;

  /* After `checkpoint_positions[n][c]` of its tokens, sequence n stores its state in slot
   * `checkpoint_slots[n][c]` of `checkpoints` [slots, HV, K, V], which may be the states' own pool.
   * Both are [N, C]. Entries with a padding slot are unused; the others rise from 1. */
  deltarule_tensor checkpoints;
  deltarule_tensor checkpoint_positions;
  deltarule_tensor checkpoint_slots;

  deltarule_tensor a_log;   /* absent (0) or [HG] of g; any float type */
  deltarule_tensor dt_bias; /* absent (0), [HG], or [HG, K] for a per-channel g; any float type */

  deltarule_tensor faults; /* absent or [1], i32: receives deltarule_fault bits; never cleared */

  int32_t head_mapping;    /* deltarule_head_mapping */
  int32_t state_layout;    /* deltarule_state_layout */
  int32_t gate_activation; /* deltarule_gate_activation */
  int32_t beta_activation; /* deltarule_beta_activation */
  int32_t algorithm;       /* deltarule_algorithm */
  /* Each of these five is refused without its activation or its flag. */
  float gate_lower_bound;
  float gate_cap;
  float state_limit;
  double scale;
  int64_t padding_slot;

  const struct deltarule_drafts* drafts; /* optional: speculative verify and the token log */
  const struct deltarule_layer* layer;   /* optional: the convolution and the gated norm */

  /* Absent (to nearest) or [1], i32 or i64: 16-bit states are rounded stochastically, so that small
   * changes count on average. Its low 32 bits are the seed: give each step another. */
  deltarule_tensor rounding_seed;
} deltarule_args;

typedef enum deltarule_device { DELTARULE_CPU = 0, DELTARULE_CUDA = 1 } deltarule_device;

/* The newest instruction set that a call may use. */
typedef enum deltarule_isa {
  DELTARULE_ISA_BEST = 0,
  DELTARULE_ISA_BASELINE = 1, /* SSE2 or NEON */
  DELTARULE_ISA_AVX2 = 2,
  DELTARULE_ISA_AVX512 = 3,
  DELTARULE_ISA_SM80 = 80,
  DELTARULE_ISA_SM90 = 90
} deltarule_isa;

/* Runs task(task_data, i) once for each i in [0, count), on any threads, and then returns. */
typedef void (*deltarule_parallel_for)(void* pool, int32_t count,
                                       void (*task)(void* task_data, int32_t index),
                                       void* task_data);

/* How Hopper's fused prefill can divide its work. The portable one reports only segments. */
typedef enum deltarule_split {
  DELTARULE_SPLIT_VALUES = 1,      /* two blocks took half of a head's columns each */
  DELTARULE_SPLIT_STREAM_K = 2,    /* a block passed a state on to another */
  DELTARULE_SPLIT_OUTPUTS = 4,     /* two blocks ran one sequence, and shared its outputs */
  DELTARULE_SPLIT_SEGMENTS = 8,    /* the segments of a sequence ran side by side */
  DELTARULE_SPLIT_TOKEN_LOOP = 16, /* a chunk was run token by token */
  DELTARULE_SPLIT_WINDOWS = 32,    /* a segment's end was found from its last tokens alone */
  DELTARULE_SPLIT_RERUN = 64       /* those proved too few, and the sequence was run again whole */
} deltarule_split;

/* Shows what a GPU call did, for tests and profiles. Either part may be null. */
typedef struct deltarule_trace {
  void (*on_launch)(void* user, const char* kernel); /* the name is static, and mangled */
  void* user;
  int32_t* splits; /* on the device: receives deltarule_split bits; never cleared */
} deltarule_trace;

/* Where a call runs. A null context is the CPU with its default threads. */
typedef struct deltarule_context {
  uint32_t struct_size;
  int32_t device;       /* deltarule_device */
  int32_t device_index; /* CUDA: the ordinal that owns the tensors and the stream */
  int32_t isa;          /* deltarule_isa */

  void* stream;    /* cudaStream_t */
  void* workspace; /* on the device; any alignment and contents; not shared by concurrent calls */
  size_t workspace_bytes;

  deltarule_parallel_for parallel_for; /* CPU: the caller's pool in place of OpenMP */
  void* pool;
  int32_t threads; /* CPU: 0 is OpenMP's default */
  /* CUDA: 0, or from 101376 on: plan as for a GPU whose blocks have no more shared memory. */
  int32_t shared_bytes;
  const deltarule_trace* trace; /* optional */
  /* CUDA: 0, or from 2 on: plan as for a GPU with no more multiprocessors, to leave the rest to
   * another stream. Only Hopper's fused prefill keeps to that many; other kernels take what is
   * free. */
  int64_t multiprocessors;
} deltarule_context;

typedef struct deltarule_plan {
  uint32_t struct_size;
  int32_t algorithm;      /* deltarule_algorithm, never AUTO */
  size_t workspace_bytes; /* depends on shapes, strides, alignment and options, never on data */
  const char* kernel;     /* a static string, such as "sm90_chunked" */
} deltarule_plan;

/* Checks `args`, and says which kernel would run and how much workspace it needs. */
DELTARULE_API deltarule_status deltarule_plan_forward(const deltarule_args* args,
                                                      const deltarule_context* context,
                                                      deltarule_plan* plan);

/* Runs the recurrence. A refused call has written nothing. A CUDA call only enqueues work: it does
 * not allocate or synchronise, and a CUDA graph can capture it. */
DELTARULE_API deltarule_status deltarule_forward(const deltarule_args* args,
                                                 const deltarule_context* context);

/* Checks `args` as a CPU call would, the contents of the index tensors included, and runs nothing.
 * Only those need lie in host memory, so an engine can check its own copies before a GPU call. */
DELTARULE_API deltarule_status deltarule_check_indices(const deltarule_args* args);

/* From now on, once that GPU meets a fault in a call without `faults`, the next call on it is
 * refused with DELTARULE_EARLIER_FAULT and the cause. Nothing waits for the device. The first call
 * for a device allocates a word of pinned memory. */
DELTARULE_API deltarule_status deltarule_watch_faults(int32_t device_index);

/* Why this thread's last failed call failed. Valid until its next call. */
DELTARULE_API const char* deltarule_last_error(void);

/* Makes a copy of `message` this thread's last error: for an adapter that has checks of its own. */
DELTARULE_API void deltarule_set_last_error(const char* message);

/* "major.minor.patch" of the library that is loaded. */
DELTARULE_API const char* deltarule_version(void);

/* 1 if this build can run `isa` on that device of this machine, else 0. */
DELTARULE_API int32_t deltarule_supports(int32_t device, int32_t device_index, int32_t isa);

#ifdef __cplusplus
}
#endif

#endif
