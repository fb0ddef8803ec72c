use std::ffi::CStr;

use crate::error::check;
use crate::operands::{tensors, Operands};
use crate::{
    sys, Algorithm, BetaActivation, Context, GateActivation, Gradients, HeadMapping, LogMode,
    NormActivation, Result, StateLayout, Tensor, TensorMut,
};

/// Which kernel a call gets, and what it needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    /// Such as "sm90_chunked".
    pub kernel: &'static str,
    /// Of device memory, for [`Context::with_workspace`]. Zero on the CPU.
    pub workspace_bytes: usize,
}

impl Plan {
    fn made_by(
        make: impl FnOnce(&mut sys::deltarule_plan) -> sys::deltarule_status,
    ) -> Result<Self> {
        let mut raw = sys::deltarule_plan::default();
        check(make(&mut raw))?;
        // SAFETY: a plan's kernel is a static string.
        let kernel = unsafe { CStr::from_ptr(raw.kernel) }.to_str().unwrap_or_default();
        Ok(Self { kernel, workspace_bytes: raw.workspace_bytes })
    }
}

/// The arguments of the recurrence, and of the layer around it.
///
/// B is the batch, T the tokens, H the q/k heads, HV the value heads and N the sequences. HG is H
/// or HV, tensor by tensor.
#[derive(Debug)]
#[must_use = "a call does nothing until it is run"]
pub struct Call<'a> {
    args: sys::deltarule_args,
    layer: sys::deltarule_layer,
    drafts: sys::deltarule_drafts,
    operands: Operands<'a>,
}

impl<'a> Call<'a> {
    /// `q` and `k` are `[B, T, H, K]`, and `v` is `[B, T, HV, V]`, all of one type.
    pub fn new(q: Tensor<'a>, k: Tensor<'a>, v: Tensor<'a>) -> Self {
        let mut operands = Operands::default();
        let args = sys::deltarule_args {
            q: operands.add("q", q),
            k: operands.add("k", k),
            v: operands.add("v", v),
            ..Default::default()
        };
        Self { args, layer: Default::default(), drafts: Default::default(), operands }
    }

    tensors! { args, "":
        /// `[B, T, HV, V]`. The forward needs it.
        out: TensorMut,
        /// The log decay: `[B, T, HG]`, or `[B, T, HG, K]` for KDA and GDN-2.
        g: Tensor,
        /// `[B, T, HG]`, or `[B, T, HG, K]` for GDN-2.
        beta: Tensor,
        /// GDN-2's write gate, `[B, T, HG, V]`.
        w: Tensor,
        /// `[HG]`, for the gate's activation.
        a_log: Tensor,
        /// `[HG]` or `[HG, K]`, for the gate's activation.
        dt_bias: Tensor,
        /// `[N + 1]`: where each sequence of a packed batch starts.
        cu_seqlens: Tensor,
        /// `[N or slots, HV, K, V]`. Without it, sequences start from zero.
        initial_state: Tensor,
        /// `[N or slots, HV, K, V]`.
        final_state: TensorMut,
        /// `[N]`: each sequence's slot. A negative one skips the sequence.
        read_slots: Tensor,
        /// `[N]`: where each final state goes, if not to the slot that was read.
        write_slots: Tensor,
        /// `[N]`: where 0, the sequence starts from zero.
        has_initial_state: Tensor,
        /// The state after every token: `[N, D, HV, K, V]`, or a pool that `token_slots` index.
        token_states: TensorMut,
        /// `[N]` or `[N, D]`.
        token_slots: Tensor,
        /// A pool `[slots, HV, K, V]` for states from within sequences.
        checkpoints: TensorMut,
        /// `[N, C]`: after how many tokens each checkpoint is stored.
        checkpoint_positions: Tensor,
        /// `[N, C]`: in which slots.
        checkpoint_slots: Tensor,
        /// One `i32`. With it, a bad index gives zero results and sets a `DELTARULE_FAULT` bit.
        faults: TensorMut,
    }

    tensors! { layer, "":
        /// `[C, W]`, where C = 2 H K + HV V: q, k and v go through a causal convolution and SiLU.
        conv_weight: Tensor,
        /// `[C]`.
        conv_bias: Tensor,
        /// `[N or slots, C, W - 1]`: the convolution's last inputs, kept with the state.
        conv_state: TensorMut,
        /// `[B, T, HV, V]`: the output goes through a gated RMS norm.
        norm_gate: Tensor,
        /// `[V]`.
        norm_weight: Tensor,
    }

    tensors! { drafts, "":
        /// `[N, D]`: the tokens are a tree of drafts, each of which follows this earlier one.
        parents: Tensor,
        /// `[N]`: 1 + the index of the last accepted token of the previous drafts.
        accepted: Tensor,
    }

    /// The initial and the final state, updated in place.
    pub fn state(mut self, state: TensorMut<'a>) -> Self {
        self.args.initial_state = self.operands.add_mut("state", state);
        self.args.final_state = self.args.initial_state;
        self
    }

    /// As [`state`](Self::state), for a pool with a log: `[slots, HV, log_floats()]`, zeros at first.
    pub fn logged_state(mut self, pool: TensorMut<'a>, log: TensorMut<'a>, mode: LogMode) -> Self {
        self = self.state(pool);
        // Named, or a later `initial_state` would be taken for the pool, and written.
        self.drafts.log_pool = self.args.final_state;
        self.drafts.log = self.operands.add_mut("log", log);
        self.drafts.log_mode = mode as i32;
        self
    }

    /// q and k become `x / sqrt(sum(x * x) + 1e-6)`.
    pub fn l2_norm_qk(self) -> Self {
        self.flag(sys::DELTARULE_L2_NORM_QK)
    }

    /// A sequence's bits do not depend on the rest of its batch.
    pub fn invariant(self) -> Self {
        self.flag(sys::DELTARULE_INVARIANT)
    }

    /// Only each sequence's first token decays, as in a decode of Gated DeltaProduct.
    pub fn single_decay(self) -> Self {
        self.flag(sys::DELTARULE_SINGLE_DECAY)
    }

    /// The output's factor, in place of `1 / sqrt(K)`.
    pub fn scale(mut self, scale: f64) -> Self {
        self.args.scale = scale;
        self.flag(sys::DELTARULE_HAS_SCALE)
    }

    /// A slot that pads, as negative ones always do.
    pub fn padding_slot(mut self, slot: i64) -> Self {
        self.args.padding_slot = slot;
        self.flag(sys::DELTARULE_HAS_PADDING_SLOT)
    }

    /// The log decay becomes `min(g, cap)`.
    pub fn gate_cap(mut self, cap: f32) -> Self {
        self.args.gate_cap = cap;
        self.flag(sys::DELTARULE_HAS_GATE_CAP)
    }

    /// The state is clamped to this size after each token.
    pub fn state_limit(mut self, limit: f32) -> Self {
        self.args.state_limit = limit;
        self.flag(sys::DELTARULE_HAS_STATE_LIMIT)
    }

    /// How `g` becomes the log decay.
    pub fn gate_activation(mut self, activation: GateActivation) -> Self {
        (self.args.gate_activation, self.args.gate_lower_bound) = match activation {
            GateActivation::LogDecay => (sys::DELTARULE_GATE_LOG_DECAY, 0.0),
            GateActivation::Softplus => (sys::DELTARULE_GATE_SOFTPLUS, 0.0),
            GateActivation::Bounded { lower_bound } => (sys::DELTARULE_GATE_BOUNDED, lower_bound),
        };
        self
    }

    /// What `beta` goes through.
    pub fn beta_activation(mut self, activation: BetaActivation) -> Self {
        self.args.beta_activation = activation as i32;
        self
    }

    /// What `norm_gate` goes through.
    pub fn norm_activation(mut self, activation: NormActivation) -> Self {
        self.layer.norm_activation = activation as i32;
        self
    }

    /// The gated norm's epsilon. The default, and 0, mean 1e-6.
    pub fn norm_epsilon(mut self, epsilon: f64) -> Self {
        self.layer.norm_epsilon = epsilon;
        self
    }

    /// Which q/k head a value head reads.
    pub fn head_mapping(mut self, mapping: HeadMapping) -> Self {
        self.args.head_mapping = mapping as i32;
        self
    }

    /// The last two axes of every state.
    pub fn state_layout(mut self, layout: StateLayout) -> Self {
        self.args.state_layout = layout as i32;
        self
    }

    /// Forces an algorithm.
    pub fn algorithm(mut self, algorithm: Algorithm) -> Self {
        self.args.algorithm = algorithm as i32;
        self
    }

    /// Checks the arguments, and says what [`forward`](Self::forward) would run.
    pub fn plan_forward(&self, context: &Context) -> Result<Plan> {
        let args = self.checked(context)?;
        // SAFETY: a plan reads only the structs.
        Plan::made_by(|plan| unsafe { sys::deltarule_plan_forward(&args, &context.raw, plan) })
    }

    /// Runs the recurrence, or on a GPU enqueues it.
    pub fn forward(&mut self, context: &Context) -> Result<()> {
        let args = self.checked(context)?;
        // SAFETY: the operands are checked, and whatever the call writes came as a `TensorMut`.
        check(unsafe { sys::deltarule_forward(&args, &context.raw) })
    }

    /// Checks the arguments, and says what [`forward_saving`](Self::forward_saving) would run.
    pub fn plan_forward_saving(&self, saved: TensorMut, context: &Context) -> Result<Plan> {
        let (args, saved) = (self.checked(context)?, checked_saved(saved, context)?);
        // SAFETY: a plan reads only the structs.
        Plan::made_by(|plan| unsafe {
            sys::deltarule_plan_forward_saving(&args, &saved, &context.raw, plan)
        })
    }

    /// [`forward`](Self::forward) for a layer, which on a GPU also fills `saved` for the backward.
    ///
    /// That is one axis in q's type, with the elements of q, k and v if the layer has a
    /// convolution, those of the output if it has a norm, and those of g if that is per channel and
    /// has an activation, and q is bf16.
    pub fn forward_saving(&mut self, saved: TensorMut, context: &Context) -> Result<()> {
        let (args, saved) = (self.checked(context)?, checked_saved(saved, context)?);
        // SAFETY: as in `forward`.
        check(unsafe { sys::deltarule_forward_saving(&args, &saved, &context.raw) })
    }

    /// Checks the arguments, and says what [`backward`](Self::backward) would run.
    pub fn plan_backward(&self, gradients: &Gradients, context: &Context) -> Result<Plan> {
        let (args, gradients) = (self.checked(context)?, gradients.checked(context)?);
        // SAFETY: a plan reads only the structs.
        Plan::made_by(|plan| unsafe {
            sys::deltarule_plan_backward(&args, gradients, &context.raw, plan)
        })
    }

    /// Overwrites the gradients that are asked for. It needs no result of the forward.
    pub fn backward(&mut self, gradients: &mut Gradients, context: &Context) -> Result<()> {
        let (args, gradients) = (self.checked(context)?, gradients.checked(context)?);
        // SAFETY: as in `forward`.
        check(unsafe { sys::deltarule_backward(&args, gradients, &context.raw) })
    }

    fn flag(mut self, flag: sys::deltarule_flag) -> Self {
        self.args.flags |= flag;
        self
    }

    /// The result points into `self`.
    fn checked(&self, context: &Context) -> Result<sys::deltarule_args> {
        self.operands.check(context)?;
        let (layer, drafts) = (&self.layer, &self.drafts);
        let any = |tensors: &[&sys::deltarule_tensor]| tensors.iter().any(|each| each.dtype != 0);
        let mut args = self.args;
        if any(&[&layer.conv_weight, &layer.conv_bias, &layer.conv_state])
            || any(&[&layer.norm_gate, &layer.norm_weight])
            || layer.norm_activation != 0
            || layer.norm_epsilon != 0.0
        {
            args.layer = layer;
        }
        if any(&[&drafts.parents, &drafts.accepted, &drafts.log]) {
            args.drafts = drafts;
        }
        Ok(args)
    }
}

fn checked_saved(saved: TensorMut, context: &Context) -> Result<sys::deltarule_tensor> {
    let mut operands = Operands::default();
    let saved = operands.add_mut("saved", saved);
    operands.check(context).map(|()| saved)
}
