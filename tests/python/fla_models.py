"""Small seeded layers of flash-linear-attention, and what each computes, in float64."""

import itertools

import torch
from torch import nn
from torch.nn.functional import conv1d, linear, silu, softplus

from token_loop import token_loop

HIDDEN = 64
_HEADS = {"head_dim": 32, "num_heads": 2}
_GROUPED = _HEADS | {"num_v_heads": 4, "allow_neg_eigval": True}
LAYERS = {
    "gdn": ("GatedDeltaNet", _GROUPED | {"conv_bias": True}),
    "kda": ("KimiDeltaAttention", _GROUPED),
    "kda-bounded": ("KimiDeltaAttention", _HEADS | {"safe_gate": True, "lower_bound": -5.0}),
    "gdn2": ("GatedDeltaNet2", _HEADS | {"num_v_heads": 4}),
    "deltanet": ("DeltaNet", {"num_heads": 2, "use_gate": True}),
    "product": ("GatedDeltaProduct", _GROUPED | {"num_householder": 3}),
    "product-ungated": ("GatedDeltaProduct", _HEADS | {"use_forget_gate": False}),
}


def make_layer(name):
    import fla.layers

    kind, options = LAYERS[name]
    return with_long_memory(getattr(fla.layers, kind)(hidden_size=HIDDEN, layer_idx=0, **options))


def with_long_memory(model):
    """The defaults forget within a few tokens, which would hide a lost state."""
    ranges = {"A_log": (-1, 0), "dt_bias": (-5, -3), "conv1d.weight": (-1, 1)}
    for name, parameter in model.named_parameters():
        for ending, limits in ranges.items():
            if name.endswith(ending):
                parameter.data.uniform_(*limits)
    return model


def convolved(x, weight, bias, history=None):
    """SiLU of the causal convolution of x [N, T, C], and the last W inputs as [N, C, W]."""
    channels, _, width = weight.shape
    history = x.new_zeros(len(x), channels, width) if history is None else history
    whole = torch.cat([history, x.mT], dim=2)
    return silu(conv1d(whole[..., 1:], weight, bias, groups=channels)).mT, whole[..., -width:]


def normed(x, gate, weight, norm):
    x = x * (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt() * weight
    return x * (gate.sigmoid() if norm.activation == "sigmoid" else silu(gate))


class Convolution(nn.Module):
    """FLA's ShortConvolution without Triton."""

    def __init__(self, original):
        super().__init__()
        self.weight, self.bias = original.weight, original.bias
        self.backend = id(self)  # GatedDeltaNet runs three of one back end as one Triton kernel

    def forward(self, x, cache, output_final_state, cu_seqlens):
        if cu_seqlens is None:
            return convolved(x, self.weight, self.bias, cache)
        parts = [
            convolved(
                x[:, begin:end], self.weight, self.bias, None if cache is None else cache[[n]]
            )
            for n, (begin, end) in enumerate(itertools.pairwise(cu_seqlens))
        ]
        outs, histories = zip(*parts, strict=True)
        return torch.cat(outs, dim=1), torch.cat(histories)


class Norm(nn.Module):
    """FLA's FusedRMSNormGated without Triton."""

    def __init__(self, original):
        super().__init__()
        self.weight, self.eps, self.activation = original.weight, original.eps, original.activation

    def forward(self, x, gate):
        return normed(x, gate, self.weight, self)


def without_triton(layer):
    for name in ("q_conv1d", "k_conv1d", "v_conv1d"):
        setattr(layer, name, Convolution(getattr(layer, name)))
    layer.o_norm = Norm(layer.o_norm)
    return layer


def in_float64(layer, weights, x):
    """The layer's output for whole sequences x [B, T, HIDDEN], from `weights` by name."""
    kind, keys, values = type(layer).__name__, layer.head_k_dim, layer.head_v_dim
    steps = getattr(layer, "num_householder", 1)

    def project(name):
        out = x
        for part in [name] if f"{name}.weight" in weights else [f"{name}.0", f"{name}.1"]:
            out = linear(out, weights[f"{part}.weight"], weights.get(f"{part}.bias"))
        return out

    def heads(rows, channels, steps=1):
        return rows.reshape(len(x), x.shape[1] * steps, -1, channels)

    def convolve(name):
        conv = f"{name}_conv1d"
        taps, bias = weights[f"{conv}.weight"], weights.get(f"{conv}.bias")
        return convolved(project(f"{name}_proj"), taps, bias)[0]

    g = w = None
    if "A_log" in weights:
        raw = project("f_proj" if hasattr(layer, "f_proj") else "a_proj") + weights["dt_bias"]
        raw, rate = heads(raw, raw.shape[2] // len(weights["A_log"])), weights["A_log"].exp()
        bound = getattr(layer, "lower_bound", None)
        g = bound * (rate[:, None] * raw).sigmoid() if bound else -rate[:, None] * softplus(raw)
    beta = project("b_proj").sigmoid() * (2 if layer.allow_neg_eigval else 1)
    if kind == "GatedDeltaNet2":
        beta, w = heads(beta, keys), heads(project("w_proj").sigmoid(), values)
    else:
        beta = heads(beta, 1, steps)
    q, k = heads(convolve("q"), keys), heads(convolve("k"), keys, steps)
    v = heads(convolve("v"), values, steps)
    out, _ = token_loop(q, k, v, g, beta, w, num_householder=steps, l2_norm=True)
    out = normed(out, heads(project("g_proj"), values), weights["o_norm.weight"], layer.o_norm)
    return linear(out.flatten(2), weights["o_proj.weight"])
