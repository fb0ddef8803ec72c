"""Small seeded models of each family that `patch` covers."""

import pytest
import torch

_COMMON = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "eos_token_id": None,
    "bos_token_id": None,
}
_GDN = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
}
_QWEN = _GDN | {"head_dim": 32}
_MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_QWEN_MOE = _QWEN | _MOE | {"num_experts": 2, "shared_expert_intermediate_size": 16}
_KIMI = _MOE | {"num_local_experts": 2, "linear_num_heads": 2, "linear_head_dim": 32}

# model class: (configuration class, its own sizes)
FAMILIES = {
    "Qwen3NextForCausalLM": ("Qwen3NextConfig", _QWEN_MOE),
    "Qwen3_5ForCausalLM": ("Qwen3_5TextConfig", _QWEN),
    "Qwen3_5MoeForCausalLM": ("Qwen3_5MoeTextConfig", _QWEN_MOE),
    "OlmoHybridForCausalLM": ("OlmoHybridConfig", _GDN),
    "KimiLinearForCausalLM": ("KimiLinearConfig", _KIMI),
}
LINEAR_LAYERS = 2


def tiny_model(family="Qwen3_5ForCausalLM", **sizes):
    transformers = pytest.importorskip("transformers")
    config_class, own_sizes = FAMILIES[family]
    config = getattr(transformers, config_class)(**_COMMON | own_sizes | sizes)
    torch.default_generator.manual_seed(0)
    model = getattr(transformers, family)(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # weak decay, or a wrong state would be forgotten unnoticed
            parameter.data.uniform_(-4, 0)
        elif name.endswith(("dt_bias", "norm.weight")):  # so that leaving one out would show
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model
