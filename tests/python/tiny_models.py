"""Small seeded models of each architecture that `patch` covers, in which the state matters."""

import copy
import inspect

import pytest
import torch

from deltarule.compat.transformers import patch
from harness import relative_error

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
# Every token takes every expert and every earlier token, so that rounding changes no choice.
_MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_QWEN = _GDN | {"head_dim": 32}
_QWEN_MOE = _QWEN | _MOE | {"num_experts": 2, "shared_expert_intermediate_size": 16}
_QWEN4 = {
    "hc_count": 2,
    "hc_lowrank": 8,
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 128,
    "indexer_compress_ratio": 4,
}
_LATENT = _MOE | {"kv_lora_rank": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
_KDA = _LATENT | {"linear_num_heads": 2, "linear_head_dim": 32}
_GLM = _KDA | {
    "n_routed_experts": 2,
    "q_lora_rank": 16,
    "index_topk": 128,
    "index_head_dim": 16,
    "index_n_heads": 2,
    "hc_mult": 2,
    "hc_sinkhorn_iters": 2,
}
_BAILING = _LATENT | {"head_dim": 32, "num_local_experts": 2, "n_group": 1, "topk_group": 1}
_VISION = {"depth": 1, "hidden_size": 16, "num_heads": 1, "intermediate_size": 16}
_VISION |= {"out_hidden_size": 64, "projection_intermediate_size": 16}

# model class: (configuration class, its own sizes, the first 5.x release that has it)
FAMILIES = {
    "Qwen3NextForCausalLM": ("Qwen3NextConfig", _QWEN_MOE, 17),
    "Qwen3_5ForCausalLM": ("Qwen3_5TextConfig", _QWEN, 17),
    "Qwen3_5MoeForCausalLM": ("Qwen3_5MoeTextConfig", _QWEN_MOE, 17),
    "Qwen4ForCausalLM": ("Qwen4TextConfig", _QWEN | _QWEN4 | {"output_gate_type": "sigmoid"}, 26),
    "Qwen4MoeForCausalLM": ("Qwen4MoeTextConfig", _QWEN_MOE | _QWEN4, 26),
    "Qwen4ExpForCausalLM": ("Qwen4ExpTextConfig", _QWEN_MOE | _QWEN4, 17),
    "LaraMiniForCausalLM": ("LaraMiniConfig", _QWEN_MOE, 24),
    "OlmoHybridForCausalLM": ("OlmoHybridConfig", _GDN, 17),
    "KimiLinearForCausalLM": ("KimiLinearConfig", _KDA | {"num_local_experts": 2}, 17),
    "Glm5NextForConditionalGeneration": ("Glm5NextTextConfig", _GLM, 17),
    "BailingHybridForCausalLM": ("BailingHybridConfig", _BAILING, 20),
}
LINEAR_LAYERS = 2
# Qwen4-Exp's n-gram embeddings, which mix tokens and share a linear layer's place in the cache.
PLE = {"ple_layer_ids": [1], "ngram_vocab_size_base": 50, "eos_token_id": 96}

families = pytest.mark.parametrize("family", FAMILIES)
# One architecture for each variant of the recurrence.
gdn_and_kda = pytest.mark.parametrize("family", ["Qwen3_5ForCausalLM", "KimiLinearForCausalLM"])


def transformers_since(minor):
    return pytest.importorskip("transformers", f"5.{minor}")


def tiny_model(family="Qwen3_5ForCausalLM", **sizes):
    config_class, own_sizes, first_release = FAMILIES[family]
    transformers = transformers_since(first_release)
    config = getattr(transformers, config_class)(**_COMMON | own_sizes | sizes)
    if family.startswith("Glm"):  # it has no class for text alone
        config = transformers.Glm5NextConfig(text_config=config.to_dict(), vision_config=_VISION)
    torch.default_generator.manual_seed(0)
    model = getattr(transformers, family)(config).eval()
    for name, parameter in model.named_parameters():
        # The default weights forget within a token or two, which would hide a lost state.
        if name.endswith("A_log"):
            parameter.data.uniform_(-1, 0)
        elif name.endswith("dt_bias"):
            parameter.data.uniform_(-5, -3)
        elif name.endswith("conv1d.weight"):
            parameter.data.normal_(0, 0.5)
        elif name.endswith("norm.weight"):  # so that leaving it out would show
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def plain_and_patched(family="Qwen3_5ForCausalLM", device="cpu", **sizes):
    plain = tiny_model(family, **sizes).to(device)
    patched = copy.deepcopy(plain)
    assert patch(patched) == LINEAR_LAYERS
    return plain, patched


def linear_layers(model):
    return [module for module in model.modules() if hasattr(module, "conv_dim")]


def random_tokens(*shape, device="cpu"):
    return torch.randint(1, 97, shape, generator=torch.Generator().manual_seed(1)).to(device)


def cache_keyword():
    parameters = inspect.signature(transformers_since(17).Qwen3_5TextModel.forward).parameters
    return "cache" if "cache" in parameters else "past_key_values"


def as_keyword(cache):
    return {cache_keyword(): cache}


def conversation(model, cache=None, device=None):
    """The logits of a left-padded prompt, three decode steps, a second turn and one more step."""
    tokens = random_tokens(2, 91, device=device or model.device)
    mask = torch.ones_like(tokens)
    mask[1, :9] = 0
    logits = []
    for begin, end in ((0, 70), (70, 71), (71, 72), (72, 73), (73, 90), (90, 91)):
        result = model(tokens[:, begin:end], mask[:, :end], use_cache=True, **as_keyword(cache))
        cache = result[cache_keyword()]
        logits.append(result.logits[mask[:, begin:end].bool()])
    return logits


def assert_all_close(actual, expected, bound=1e-4):
    for step, (one, plain) in enumerate(zip(actual, expected, strict=True)):
        assert relative_error(one, plain) < bound, f"step {step}"


def assert_same_gradients(model, plain):
    for (name, expected), actual in zip(plain.named_parameters(), model.parameters(), strict=True):
        assert (actual.grad is None) == (expected.grad is None), name
        if expected.grad is not None:
            assert relative_error(actual.grad, expected.grad, 1e-4) < 1e-3, name
