use crate::operands::{tensors, Operands};
use crate::{sys, Context, Result, Tensor, TensorMut};

/// The gradients of a loss. Each has the shape of the [`Call`](crate::Call)'s tensor of that name.
#[derive(Debug)]
#[must_use]
pub struct Gradients<'a> {
    raw: sys::deltarule_gradients,
    operands: Operands<'a>,
}

impl<'a> Gradients<'a> {
    /// Starts from the output's gradient. Then name the ones that you want.
    pub fn new(out: Tensor<'a>) -> Self {
        let mut operands = Operands::default();
        let out = operands.add("gradients.out", out);
        Self { raw: sys::deltarule_gradients { out, ..Default::default() }, operands }
    }

    tensors! { raw, "gradients.":
        /// Read, as the output's is. Without it, zero.
        final_state: Tensor,
        /// Overwritten.
        q: TensorMut,
        /// Overwritten.
        k: TensorMut,
        /// Overwritten.
        v: TensorMut,
        /// Overwritten.
        g: TensorMut,
        /// Overwritten.
        beta: TensorMut,
        /// Overwritten.
        w: TensorMut,
        /// Overwritten.
        a_log: TensorMut,
        /// Overwritten.
        dt_bias: TensorMut,
        /// Overwritten, whether or not the forward had an initial state.
        initial_state: TensorMut,
        /// Overwritten.
        conv_weight: TensorMut,
        /// Overwritten.
        conv_bias: TensorMut,
        /// Overwritten.
        conv_state: TensorMut,
        /// Overwritten.
        norm_gate: TensorMut,
        /// Overwritten.
        norm_weight: TensorMut,
        /// Read: that of the history which the forward left. Without it, zero.
        final_conv_state: Tensor,
        /// Read: what [`Call::forward_saving`](crate::Call::forward_saving) left. Without it, a
        /// GPU computes that again.
        saved: Tensor,
    }

    pub(crate) fn checked(&self, context: &Context) -> Result<&sys::deltarule_gradients> {
        self.operands.check(context).map(|()| &self.raw)
    }
}
