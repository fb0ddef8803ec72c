//! Replaces burn-gdn2's fused recurrent kernel.

use crate::error::check;
use crate::operands::Operands;
use crate::{sys, Context, Result, Slice, SliceMut, Tensor, TensorMut};

/// The sizes, under burn-gdn2's names.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Sizes {
    pub n_batch: u32,
    pub n_heads_q: u32,
    pub n_tokens: u32,
    pub dim_k: u32,
    pub dim_v: u32,
    pub hv: u32,
}

/// `q`, `k`, `g` and `b` are `[n_batch, n_heads_q, n_tokens, dim_k]`. `v` and `w` are
/// `[n_batch, hv, n_tokens, dim_v]`.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Inputs<'a> {
    pub q: Slice<'a, f32>,
    pub k: Slice<'a, f32>,
    pub v: Slice<'a, f32>,
    pub g: Slice<'a, f32>,
    pub b: Slice<'a, f32>,
    pub w: Slice<'a, f32>,
}

/// GDN-2, which decays by key row and reads after the write; burn-gdn2 0.1.0 did neither. `out` has
/// the shape of `v`, and `state` is `[n_batch, hv, dim_k, dim_v]`. A GPU finds its own workspace.
pub fn fused_recurrent<'a>(
    context: &Context,
    inputs: Inputs<'a>,
    out: impl Into<SliceMut<'a, f32>>,
    state: impl Into<SliceMut<'a, f32>>,
    scale: f32,
    sizes: Sizes,
) -> Result<()> {
    let Sizes { n_batch, n_heads_q, n_tokens, dim_k, dim_v, hv } = sizes;
    let [keys, values, states] = [
        [n_batch, n_heads_q, n_tokens, dim_k],
        [n_batch, hv, n_tokens, dim_v],
        [n_batch, hv, dim_k, dim_v],
    ]
    .map(|shape| shape.map(|size| size as usize));
    let mut operands = Operands::default();
    let [q, k, v, g, b, w] = [
        ("q", inputs.q, keys),
        ("k", inputs.k, keys),
        ("v", inputs.v, values),
        ("g", inputs.g, keys),
        ("b", inputs.b, keys),
        ("w", inputs.w, values),
    ]
    .map(|(name, slice, shape)| operands.add(name, Tensor::new(slice, shape)).data.cast());
    let out = operands.add_mut("out", TensorMut::new(out, values)).data.cast();
    let state = operands.add_mut("state", TensorMut::new(state, states)).data.cast();
    operands.check(context)?;
    // SAFETY: the operands are checked, in the shapes that the function gives them.
    check(unsafe {
        sys::deltarule_burn_fused_recurrent(
            &context.raw,
            q,
            k,
            v,
            g,
            b,
            w,
            out,
            state,
            scale,
            n_batch,
            n_heads_q,
            n_tokens,
            dim_k,
            dim_v,
            hv,
        )
    })
}
