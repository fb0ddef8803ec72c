//! The C ABI of deltarule, name for name. The headers in `include/deltarule` document it.
//!
//! A struct's `default()` has its `struct_size` set and every other field zero.

#![no_std]
#![allow(non_camel_case_types)]

use core::ffi::{c_char, c_void};

pub const DELTARULE_MAX_RANK: usize = 5;
pub const DELTARULE_MAX_HEAD_DIM: usize = 512;
pub const DELTARULE_MAX_SEQUENCES: usize = 4194304;
pub const DELTARULE_MAX_DRAFTS: usize = 32;
pub const DELTARULE_MAX_CONV_WIDTH: usize = 4;

pub type deltarule_status = i32;
pub const DELTARULE_OK: deltarule_status = 0;
pub const DELTARULE_INVALID_VALUE: deltarule_status = 1;
pub const DELTARULE_INVALID_TYPE: deltarule_status = 2;
pub const DELTARULE_UNSUPPORTED: deltarule_status = 3;
pub const DELTARULE_OUT_OF_MEMORY: deltarule_status = 4;
pub const DELTARULE_DEVICE_ERROR: deltarule_status = 5;
pub const DELTARULE_EARLIER_FAULT: deltarule_status = 6;

pub type deltarule_fault = i32;
pub const DELTARULE_FAULT_CU_SEQLENS: deltarule_fault = 1;
pub const DELTARULE_FAULT_SLOT: deltarule_fault = 2;
pub const DELTARULE_FAULT_ACCEPTED: deltarule_fault = 4;
pub const DELTARULE_FAULT_CHECKPOINT: deltarule_fault = 8;
pub const DELTARULE_FAULT_DRAFTS: deltarule_fault = 16;

pub type deltarule_dtype = i32;
pub const DELTARULE_F32: deltarule_dtype = 1;
pub const DELTARULE_BF16: deltarule_dtype = 2;
pub const DELTARULE_F16: deltarule_dtype = 3;
pub const DELTARULE_F64: deltarule_dtype = 4;
pub const DELTARULE_I32: deltarule_dtype = 5;
pub const DELTARULE_I64: deltarule_dtype = 6;
pub const DELTARULE_U8: deltarule_dtype = 7;

pub type deltarule_head_mapping = i32;
pub const DELTARULE_HEADS_GROUPED: deltarule_head_mapping = 0;
pub const DELTARULE_HEADS_TILED: deltarule_head_mapping = 1;

pub type deltarule_state_layout = i32;
pub const DELTARULE_STATE_KV: deltarule_state_layout = 0;
pub const DELTARULE_STATE_VK: deltarule_state_layout = 1;

pub type deltarule_gate_activation = i32;
pub const DELTARULE_GATE_LOG_DECAY: deltarule_gate_activation = 0;
pub const DELTARULE_GATE_SOFTPLUS: deltarule_gate_activation = 1;
pub const DELTARULE_GATE_BOUNDED: deltarule_gate_activation = 2;

pub type deltarule_beta_activation = i32;
pub const DELTARULE_BETA_IDENTITY: deltarule_beta_activation = 0;
pub const DELTARULE_BETA_SIGMOID: deltarule_beta_activation = 1;
pub const DELTARULE_BETA_DOUBLE_SIGMOID: deltarule_beta_activation = 2;

pub type deltarule_algorithm = i32;
pub const DELTARULE_ALGORITHM_AUTO: deltarule_algorithm = 0;
pub const DELTARULE_ALGORITHM_RECURRENT: deltarule_algorithm = 1;
pub const DELTARULE_ALGORITHM_CHUNKED: deltarule_algorithm = 2;
pub const DELTARULE_ALGORITHM_REFERENCE: deltarule_algorithm = 3;

pub type deltarule_flag = u32;
pub const DELTARULE_L2_NORM_QK: deltarule_flag = 1;
pub const DELTARULE_HAS_SCALE: deltarule_flag = 2;
pub const DELTARULE_HAS_PADDING_SLOT: deltarule_flag = 4;
pub const DELTARULE_HAS_GATE_CAP: deltarule_flag = 8;
pub const DELTARULE_HAS_STATE_LIMIT: deltarule_flag = 16;
pub const DELTARULE_INVARIANT: deltarule_flag = 32;
pub const DELTARULE_KNOWN_POINTERS: deltarule_flag = 64;
pub const DELTARULE_SINGLE_DECAY: deltarule_flag = 128;

pub type deltarule_device = i32;
pub const DELTARULE_CPU: deltarule_device = 0;
pub const DELTARULE_CUDA: deltarule_device = 1;

pub type deltarule_isa = i32;
pub const DELTARULE_ISA_BEST: deltarule_isa = 0;
pub const DELTARULE_ISA_BASELINE: deltarule_isa = 1;
pub const DELTARULE_ISA_AVX2: deltarule_isa = 2;
pub const DELTARULE_ISA_AVX512: deltarule_isa = 3;
pub const DELTARULE_ISA_SM80: deltarule_isa = 80;
pub const DELTARULE_ISA_SM90: deltarule_isa = 90;

pub type deltarule_split = i32;
pub const DELTARULE_SPLIT_VALUES: deltarule_split = 1;
pub const DELTARULE_SPLIT_STREAM_K: deltarule_split = 2;
pub const DELTARULE_SPLIT_OUTPUTS: deltarule_split = 4;
pub const DELTARULE_SPLIT_SEGMENTS: deltarule_split = 8;
pub const DELTARULE_SPLIT_TOKEN_LOOP: deltarule_split = 16;
pub const DELTARULE_SPLIT_WINDOWS: deltarule_split = 32;
pub const DELTARULE_SPLIT_RERUN: deltarule_split = 64;

pub type deltarule_log_mode = i32;
pub const DELTARULE_LOG_VERIFY: deltarule_log_mode = 0;
pub const DELTARULE_LOG_DECODE: deltarule_log_mode = 1;
pub const DELTARULE_LOG_FLUSH: deltarule_log_mode = 2;

pub type deltarule_norm_activation = i32;
pub const DELTARULE_NORM_SILU: deltarule_norm_activation = 0;
pub const DELTARULE_NORM_SIGMOID: deltarule_norm_activation = 1;

pub type deltarule_parallel_for = Option<
    unsafe extern "C" fn(
        pool: *mut c_void,
        count: i32,
        task: unsafe extern "C" fn(task_data: *mut c_void, index: i32),
        task_data: *mut c_void,
    ),
>;

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct deltarule_tensor {
    pub data: *mut c_void,
    pub dtype: i32,
    pub rank: i32,
    pub shape: [i64; DELTARULE_MAX_RANK],
    pub stride: [i64; DELTARULE_MAX_RANK],
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct deltarule_args {
    pub struct_size: u32,
    pub flags: u32,
    pub q: deltarule_tensor,
    pub k: deltarule_tensor,
    pub v: deltarule_tensor,
    pub g: deltarule_tensor,
    pub beta: deltarule_tensor,
    pub w: deltarule_tensor,
    pub out: deltarule_tensor,
    pub cu_seqlens: deltarule_tensor,
    pub initial_state: deltarule_tensor,
    pub final_state: deltarule_tensor,
    pub read_slots: deltarule_tensor,
    pub write_slots: deltarule_tensor,
    pub has_initial_state: deltarule_tensor,
    pub token_states: deltarule_tensor,
    pub token_slots: deltarule_tensor,
    pub checkpoints: deltarule_tensor,
    pub checkpoint_positions: deltarule_tensor,
    pub checkpoint_slots: deltarule_tensor,
    pub a_log: deltarule_tensor,
    pub dt_bias: deltarule_tensor,
    pub faults: deltarule_tensor,
    pub head_mapping: i32,
    pub state_layout: i32,
    pub gate_activation: i32,
    pub beta_activation: i32,
    pub algorithm: i32,
    pub gate_lower_bound: f32,
    pub gate_cap: f32,
    pub state_limit: f32,
    pub scale: f64,
    pub padding_slot: i64,
    pub drafts: *const deltarule_drafts,
    pub layer: *const deltarule_layer,
    pub rounding_seed: deltarule_tensor,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct deltarule_trace {
    pub on_launch: Option<unsafe extern "C" fn(user: *mut c_void, kernel: *const c_char)>,
    pub user: *mut c_void,
    pub splits: *mut i32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct deltarule_context {
    pub struct_size: u32,
    pub device: i32,
    pub device_index: i32,
    pub isa: i32,
    pub stream: *mut c_void,
    pub workspace: *mut c_void,
    pub workspace_bytes: usize,
    pub parallel_for: deltarule_parallel_for,
    pub pool: *mut c_void,
    pub threads: i32,
    pub shared_bytes: i32,
    pub trace: *const deltarule_trace,
    pub multiprocessors: i64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct deltarule_plan {
    pub struct_size: u32,
    pub algorithm: i32,
    pub workspace_bytes: usize,
    pub kernel: *const c_char,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct deltarule_drafts {
    pub struct_size: u32,
    pub log_mode: i32,
    pub parents: deltarule_tensor,
    pub accepted: deltarule_tensor,
    pub log: deltarule_tensor,
    pub log_pool: deltarule_tensor,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct deltarule_layer {
    pub struct_size: u32,
    pub norm_activation: i32,
    pub conv_weight: deltarule_tensor,
    pub conv_bias: deltarule_tensor,
    pub conv_state: deltarule_tensor,
    pub norm_gate: deltarule_tensor,
    pub norm_weight: deltarule_tensor,
    pub norm_epsilon: f64,
    pub conv_token_states: deltarule_tensor,
    pub conv_checkpoints: deltarule_tensor,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct deltarule_flush_args {
    pub struct_size: u32,
    pub flags: u32,
    pub state: deltarule_tensor,
    pub log: deltarule_tensor,
    pub slots: deltarule_tensor,
    pub accepted: deltarule_tensor,
    pub faults: deltarule_tensor,
    pub padding_slot: i64,
    pub state_layout: i32,
    pub reserved: i32,
    pub conv_weight: deltarule_tensor,
    pub conv_state: deltarule_tensor,
    pub rounding_seed: deltarule_tensor,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct deltarule_gradients {
    pub struct_size: u32,
    pub reserved: u32,
    pub out: deltarule_tensor,
    pub final_state: deltarule_tensor,
    pub q: deltarule_tensor,
    pub k: deltarule_tensor,
    pub v: deltarule_tensor,
    pub g: deltarule_tensor,
    pub beta: deltarule_tensor,
    pub w: deltarule_tensor,
    pub a_log: deltarule_tensor,
    pub dt_bias: deltarule_tensor,
    pub initial_state: deltarule_tensor,
    pub conv_weight: deltarule_tensor,
    pub conv_bias: deltarule_tensor,
    pub conv_state: deltarule_tensor,
    pub norm_gate: deltarule_tensor,
    pub norm_weight: deltarule_tensor,
    pub final_conv_state: deltarule_tensor,
    pub saved: deltarule_tensor,
}

impl Default for deltarule_tensor {
    fn default() -> Self {
        // SAFETY: zero is a value of every field.
        unsafe { core::mem::zeroed() }
    }
}

impl Default for deltarule_trace {
    fn default() -> Self {
        Self { on_launch: None, user: core::ptr::null_mut(), splits: core::ptr::null_mut() }
    }
}

macro_rules! sized_by_default {
    ($($name:ident),*) => {$(
        impl Default for $name {
            fn default() -> Self {
                // SAFETY: zero is a value of every field.
                Self { struct_size: size_of::<Self>() as u32, ..unsafe { core::mem::zeroed() } }
            }
        }
    )*};
}

sized_by_default!(
    deltarule_args,
    deltarule_context,
    deltarule_plan,
    deltarule_drafts,
    deltarule_layer,
    deltarule_flush_args,
    deltarule_gradients
);

extern "C" {
    pub fn deltarule_plan_forward(
        args: *const deltarule_args,
        context: *const deltarule_context,
        plan: *mut deltarule_plan,
    ) -> deltarule_status;
    pub fn deltarule_forward(
        args: *const deltarule_args,
        context: *const deltarule_context,
    ) -> deltarule_status;
    pub fn deltarule_check_indices(args: *const deltarule_args) -> deltarule_status;
    pub fn deltarule_watch_faults(device_index: i32) -> deltarule_status;
    pub fn deltarule_last_error() -> *const c_char;
    pub fn deltarule_set_last_error(message: *const c_char);
    pub fn deltarule_version() -> *const c_char;
    pub fn deltarule_supports(device: i32, device_index: i32, isa: i32) -> i32;
    pub fn deltarule_log_floats(key_dim: i32, value_dim: i32, capacity: i32) -> i64;
    pub fn deltarule_flush_log(
        args: *const deltarule_flush_args,
        context: *const deltarule_context,
    ) -> deltarule_status;
    pub fn deltarule_check_flush_indices(args: *const deltarule_flush_args) -> deltarule_status;
    pub fn deltarule_plan_forward_saving(
        args: *const deltarule_args,
        saved: *const deltarule_tensor,
        context: *const deltarule_context,
        plan: *mut deltarule_plan,
    ) -> deltarule_status;
    pub fn deltarule_forward_saving(
        args: *const deltarule_args,
        saved: *const deltarule_tensor,
        context: *const deltarule_context,
    ) -> deltarule_status;
    pub fn deltarule_plan_backward(
        args: *const deltarule_args,
        gradients: *const deltarule_gradients,
        context: *const deltarule_context,
        plan: *mut deltarule_plan,
    ) -> deltarule_status;
    pub fn deltarule_backward(
        args: *const deltarule_args,
        gradients: *const deltarule_gradients,
        context: *const deltarule_context,
    ) -> deltarule_status;
    pub fn deltarule_makepad_gated_delta_net_f32(
        context: *const deltarule_context,
        q: *const f32,
        k: *const f32,
        v: *const f32,
        g: *const f32,
        beta: *const f32,
        state: *const f32,
        dst: *mut f32,
        sv: u32,
        h: u32,
        n_tokens: u32,
        n_seqs: u32,
        sq1: u32,
        sq2: u32,
        sq3: u32,
        sv1: u32,
        sv2: u32,
        sv3: u32,
        sb1: u32,
        sb2: u32,
        sb3: u32,
        neqk1: u32,
        rq3: u32,
        kda: u32,
    ) -> deltarule_status;
    pub fn deltarule_burn_fused_recurrent(
        context: *const deltarule_context,
        q: *const f32,
        k: *const f32,
        v: *const f32,
        g: *const f32,
        b: *const f32,
        w: *const f32,
        out: *mut f32,
        state: *mut f32,
        scale: f32,
        n_batch: u32,
        n_heads_q: u32,
        n_tokens: u32,
        dim_k: u32,
        dim_v: u32,
        hv: u32,
    ) -> deltarule_status;
}
