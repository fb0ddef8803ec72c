"""The fingerprints of the transformers and FLA code that our calls are known to equal.

Each comment names the first release that has the code. To add a release, compare the functions
that `explain` names with the release before. If `_families.py` and `_fused.py` still do all that
they do, to the cache too, add the fingerprints that it gives and run the tests.
"""

from deltarule.compat.transformers import _families


def unrecognised(name: str, fingerprint: str) -> str:
    return f"the code of {name} is not recognised (fingerprint {fingerprint})"


# The layer's forward. Architectures that share it share a family.
LAYERS = {
    "db03065395fe": _families.QWEN3_5,  # 5.17
    "7420441d0af1": _families.QWEN3_5,  # 5.21
    "1c98b104f91b": _families.QWEN3_5,  # 5.23
    "a726b202bb7f": _families.QWEN3_5,  # 5.24
    "9d718ab4211b": _families.QWEN3_5,  # 5.25
    "cab583a90714": _families.QWEN3_5,  # 5.26
    "f09d44fc526d": _families.QWEN3_NEXT,  # 5.17
    "1d2be5ae7b58": _families.QWEN3_NEXT,  # 5.21
    "687f4a09fe4c": _families.QWEN3_NEXT,  # 5.23
    "2293c3a2f71d": _families.QWEN3_NEXT,  # 5.24
    "80265954c6bf": _families.QWEN3_NEXT,  # 5.25
    "5368dbabaefb": _families.QWEN3_NEXT,  # 5.26
    "b0dfd324dfc1": _families.OLMO_HYBRID,  # 5.17
    "98c5d9b7077f": _families.OLMO_HYBRID,  # 5.21
    "88b808907731": _families.OLMO_HYBRID,  # 5.23
    "a99f0b292bdd": _families.OLMO_HYBRID,  # 5.24
    "e6e4b0ff68f8": _families.OLMO_HYBRID,  # 5.25
    "157880e838a4": _families.OLMO_HYBRID,  # 5.26
    "6dc738c817bd": _families.KIMI_LINEAR,  # 5.17
    "300dbb6f5a1a": _families.KIMI_LINEAR,  # 5.21
    "0df1731860b0": _families.KIMI_LINEAR,  # 5.24
    "afadb2f42c95": _families.KIMI_LINEAR,  # 5.25
    "f7a2a6edb4af": _families.KIMI_LINEAR,  # 5.26
    "d54ca3d3176e": _families.BAILING_HYBRID,  # 5.20
    "90b0c52a1933": _families.BAILING_HYBRID,  # 5.21
    "d8694c75c34b": _families.BAILING_HYBRID,  # 5.24
    "2b6dda15ba53": _families.BAILING_HYBRID,  # 5.25
    "95c86f0bee14": _families.BAILING_HYBRID,  # 5.26
}

# The functions that it calls, but for the padding mask, which the fused layer calls too.
HELPERS = {
    "210a68d434a4",  # causal_conv1d_fn, 5.17
    "5743b54e5332",  # causal_conv1d_fn, 5.26
    "4129eab27687",  # causal_conv1d_forward, 5.25
    "e3c06f067ed9",  # causal_conv1d_update, 5.17
    "45278def739a",  # chunk_kimi_delta_attention, 5.17
    "f2d39b9edeae",  # l2norm, 5.17
    "579fd465abec",  # l2norm, 5.17
    "7bbb15878f08",  # recurrent_kimi_delta_attention, 5.17
    "5e3c30d5e477",  # torch_chunk_gated_delta_rule, 5.17
    "93bdbed40a0a",  # torch_chunk_gated_delta_rule, 5.23
    "60f35d7b3b89",  # torch_recurrent_gated_delta_rule, 5.17
    "0d5359440f42",  # torch_recurrent_gated_delta_rule, 5.23
}

# The forward of the gated norm. The two differ in where they round.
NORMS = {
    "78222cbdcbcb",  # 5.17
    "cf6976411ac0",  # 5.17
}

FORGET_GATES = {
    "05fd8adf4ed1": _families.kimi_gate,  # 5.17
    "7ffa9c4d7a01": _families.glm_gate,  # 5.17
    "87dd345731d8": _families.bailing_gate,  # 5.20
}

# All the methods through which the layer reads and writes a cache.
CACHES = {
    "0a78c55f0c5e",  # 5.17
    "928659a1982e",  # 5.21
    "29ac84197051",  # 5.23
    "e3ca9066924e",  # 5.25
}

# The model types whose attention keeps documents apart by `position_ids`, and in which nothing else
# mixes tokens. The sparse attention of GLM5-Next and the Qwen4 models does not.
PACKING_MODELS = {
    "bailing_hybrid",
    "kimi_linear",
    "lara_mini",
    "olmo_hybrid",
    "qwen3_5_moe_text",
    "qwen3_5_text",
    "qwen3_next",
}

# flash-linear-attention's layers, and the operators that `compat.fla` is known to equal.
FLA_LAYERS = {
    "31e742338ba0",  # DeltaNet, 0.6.2
    "59bab4bdae26",  # GatedDeltaNet, 0.6.2
    "bedb57a3adf9",  # GatedDeltaNet2, 0.6.2
    "7f09e72ff1a9",  # GatedDeltaProduct, 0.6.2
    "247668ad1db8",  # KimiDeltaAttention, 0.6.2
}

FLA_OPERATORS = {
    "a0b34839f61e",  # chunk_delta_rule, 0.6.2
    "207d4a555d4e",  # chunk_gated_delta_product, 0.6.2
    "2cc9faebbd0a",  # chunk_gated_delta_rule, 0.6.2
    "2e8a2349e5bd",  # chunk_gdn2, 0.6.2
    "b1297b0c92a1",  # chunk_kda, 0.6.2
    "cc9acbba9650",  # fused_recurrent_delta_rule, 0.6.2
    "a51aee84a8ff",  # fused_recurrent_gated_delta_rule, 0.6.2
    "89df002dd7da",  # fused_recurrent_gdn2, 0.6.2
    "40977dd56163",  # fused_recurrent_kda, 0.6.2
}
