//! Replaces makepad's gated delta net kernel.

use crate::error::check;
use crate::operands::Operands;
use crate::{sys, Context, Result, Slice, SliceMut, Tensor, TensorMut};

/// The sizes, under makepad's names. Strides count elements: a head's, a token's and a sequence's.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    /// K and V.
    pub sv: u32,
    /// The value heads.
    pub h: u32,
    /// Of each sequence.
    pub n_tokens: u32,
    /// The sequences.
    pub n_seqs: u32,
    /// The strides of `q` and `k`.
    pub sq: [u32; 3],
    /// The strides of `v`.
    pub sv_strides: [u32; 3],
    /// The strides of `beta`, and of `g`. With `kda`, those of `g` are `sv` times these.
    pub sb: [u32; 3],
    /// The q/k heads, which are grouped.
    pub neqk1: u32,
    /// Sequence n reads `q` and `k` at `n / rq3`.
    pub rq3: u32,
    /// Whether `g` has a value for each channel.
    pub kda: bool,
}

/// `state` is `[n_seqs, h, V, K]`. The others are laid out as [`Sizes`] says.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Inputs<'a> {
    pub q: Slice<'a, f32>,
    pub k: Slice<'a, f32>,
    pub v: Slice<'a, f32>,
    pub g: Slice<'a, f32>,
    pub beta: Slice<'a, f32>,
    pub state: Slice<'a, f32>,
}

/// `dst` gets the output `[n_seqs, n_tokens, h, sv]`, then the final state. A GPU finds its own
/// workspace.
pub fn gated_delta_net<'a>(
    context: &Context,
    inputs: Inputs<'a>,
    dst: impl Into<SliceMut<'a, f32>>,
    sizes: Sizes,
) -> Result<()> {
    let Sizes { sv, h, n_tokens, n_seqs, sq, sv_strides, sb, neqk1, rq3, kda } = sizes;
    let rows = |slice, sequences: u32, heads: u32, channels: u32, strides: [u32; 3], unit: u32| {
        let [head, token, sequence] =
            strides.map(|stride| (stride as usize).saturating_mul(unit as usize));
        let shape = [sequences, n_tokens, heads, channels].map(|size| size as usize);
        Tensor::strided(slice, shape, [sequence, token, head, 1])
    };
    let qk_sequences = n_seqs.div_ceil(rq3.max(1));
    let decays = if kda { sv } else { 1 };
    let mut operands = Operands::default();
    let [q, k, v, g, beta, state] = [
        ("q", rows(inputs.q, qk_sequences, neqk1, sv, sq, 1)),
        ("k", rows(inputs.k, qk_sequences, neqk1, sv, sq, 1)),
        ("v", rows(inputs.v, n_seqs, h, sv, sv_strides, 1)),
        ("g", rows(inputs.g, n_seqs, h, decays, sb, decays)),
        ("beta", rows(inputs.beta, n_seqs, h, 1, sb, 1)),
        ("state", Tensor::new(inputs.state, [n_seqs, h, sv, sv].map(|size| size as usize))),
    ]
    .map(|(name, tensor)| operands.add(name, tensor).data.cast());
    let dst_rows = (n_tokens as usize).saturating_add(sv as usize);
    let dst_shape = [n_seqs as usize, dst_rows, h as usize, sv as usize];
    let dst = operands.add_mut("dst", TensorMut::new(dst, dst_shape)).data.cast();
    operands.check(context)?;
    let ([sq1, sq2, sq3], [sv1, sv2, sv3], [sb1, sb2, sb3]) = (sq, sv_strides, sb);
    // SAFETY: the operands are checked, in the shapes that the function gives them.
    check(unsafe {
        sys::deltarule_makepad_gated_delta_net_f32(
            &context.raw,
            q,
            k,
            v,
            g,
            beta,
            state,
            dst,
            sv,
            h,
            n_tokens,
            n_seqs,
            sq1,
            sq2,
            sq3,
            sv1,
            sv2,
            sv3,
            sb1,
            sb2,
            sb3,
            neqk1,
            rq3,
            kda.into(),
        )
    })
}
