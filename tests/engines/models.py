"""Seeded models whose output depends heavily on the recurrent state. Nothing is downloaded."""

import zlib

import torch

VOCABULARY = 256
# Prompts and likely outputs share so few tokens that n-gram drafts are often right.
COMMON_TOKENS = 6

_SMALL = {
    "dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 512,
    "hidden_act": "silu",
    "max_position_embeddings": 16384,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}


def _gdn(architecture, model_type, qk_heads, value_heads, layers=(2, 1), **more):
    linear, blocks = layers
    types = (["linear_attention"] * linear + ["full_attention"]) * blocks
    return _SMALL | {
        "architectures": [architecture],
        "model_type": model_type,
        "num_hidden_layers": len(types),
        "layer_types": types,
        "num_attention_heads": 2 * max(1, value_heads // 8),
        "num_key_value_heads": max(1, value_heads // 8),
        "head_dim": 256,
        "linear_num_key_heads": qk_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        **more,
    }


def qwen3_5(qk_heads, value_heads, **more):
    more = {"mamba_ssm_dtype": "float32"} | more
    return _gdn("Qwen3_5ForCausalLM", "qwen3_5_text", qk_heads, value_heads, **more)


def qwen3_next(qk_heads, value_heads):
    return _gdn("Qwen3NextForCausalLM", "qwen3_next", qk_heads, value_heads, num_experts=0)


def olmo_hybrid(qk_heads, value_heads):
    sizes = {"linear_key_head_dim": 96, "linear_value_head_dim": 192, "head_dim": 128}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "linear_allow_neg_eigval": True}
    return _gdn("OlmoHybridForCausalLM", "olmo_hybrid", qk_heads, value_heads, **sizes)


def kimi_linear(_, heads):
    """Without its latent attention, beside which vLLM caches no prefixes on a CPU."""
    return _SMALL | {
        "architectures": ["KimiLinearForCausalLM"],
        "model_type": "kimi_linear",
        "num_hidden_layers": 2,
        "first_k_dense_replace": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "linear_attn_config": {
            "kda_layers": [1, 2],
            "full_attn_layers": [],
            "head_dim": 128,
            "num_heads": heads,
            "short_conv_kernel_size": 4,
        },
    }


def half_of_qwen3_5_9b():
    """16 of its 32 layers, and a small vocabulary."""
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "vocab_size": 32768}
    return qwen3_5(16, 32, layers=(3, 4), num_attention_heads=16, num_key_value_heads=4, **sizes)


@torch.no_grad()
def seed(module):
    """Each weight depends only on its name and shape, so every process gets the same model."""
    for name, weight in module.named_parameters():
        generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
        noise = torch.randn(weight.shape, generator=generator, device=weight.device)
        if name.endswith("dt_bias"):
            values = 0.5 * noise - 6  # a token is remembered for hundreds of steps
        elif name.endswith(("A_log", "conv1d.weight", "embed_tokens.weight")):
            values = 0.5 * noise
        elif weight.ndim == 1:
            values = 1 + 0.2 * noise  # norms
        else:
            values = noise * weight.shape[-1] ** -0.5
        if name.endswith(("mlp.down_proj.weight", "self_attn.qkv_proj.weight")):
            values *= 0.1
        if name.endswith("lm_head.weight"):
            values *= 0.5
            values[COMMON_TOKENS:] *= 0.1
        weight.copy_(values)
