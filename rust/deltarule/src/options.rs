use crate::sys;

/// Which q/k head a value head reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub enum HeadMapping {
    /// `h / (HV / H)`, the default.
    Grouped = sys::DELTARULE_HEADS_GROUPED,
    /// `h % H`.
    Tiled = sys::DELTARULE_HEADS_TILED,
}

/// The last two axes of every state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub enum StateLayout {
    /// `[K, V]`, the default.
    Kv = sys::DELTARULE_STATE_KV,
    /// `[V, K]`.
    Vk = sys::DELTARULE_STATE_VK,
}

/// How `g` becomes the log decay.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GateActivation {
    /// It is the log decay: the default.
    LogDecay,
    /// `-exp(a_log) * softplus(g + dt_bias)`.
    Softplus,
    /// `lower_bound * sigmoid(exp(a_log) * (g + dt_bias))`.
    Bounded {
        /// Negative.
        lower_bound: f32,
    },
}

/// What `beta` goes through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub enum BetaActivation {
    /// Nothing: the default.
    Identity = sys::DELTARULE_BETA_IDENTITY,
    /// `sigmoid(beta)`.
    Sigmoid = sys::DELTARULE_BETA_SIGMOID,
    /// `2 * sigmoid(beta)`.
    DoubleSigmoid = sys::DELTARULE_BETA_DOUBLE_SIGMOID,
}

/// What the gated norm's gate goes through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub enum NormActivation {
    /// The default.
    Silu = sys::DELTARULE_NORM_SILU,
    /// `sigmoid(norm_gate)`.
    Sigmoid = sys::DELTARULE_NORM_SIGMOID,
}

/// How the recurrence is computed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub enum Algorithm {
    /// By the lengths: the default.
    Auto = sys::DELTARULE_ALGORITHM_AUTO,
    /// Token by token.
    Recurrent = sys::DELTARULE_ALGORITHM_RECURRENT,
    /// In chunks, as matrix products.
    Chunked = sys::DELTARULE_ALGORITHM_CHUNKED,
    /// The float64 token loop, on the CPU only.
    Reference = sys::DELTARULE_ALGORITHM_REFERENCE,
}

/// What a call's tokens are to its log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub enum LogMode {
    /// Drafts: the next call's `accepted` says which of them count.
    Verify = sys::DELTARULE_LOG_VERIFY,
    /// Final tokens: the state is written when they fill the log.
    Decode = sys::DELTARULE_LOG_DECODE,
    /// Nothing is logged, and the slots that the call uses end up to date.
    Flush = sys::DELTARULE_LOG_FLUSH,
}
