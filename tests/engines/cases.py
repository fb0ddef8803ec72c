"""The jobs. Each is one engine in one configuration; `plain` names the job that it is held to."""


def _drafts(count):
    lookup = {"prompt_lookup_min": 1, "prompt_lookup_max": 3}
    return {"speculative_config": {"method": "ngram", "num_speculative_tokens": count, **lookup}}


def proofs(gpu):
    """`steps` are the kinds of step that must have reached the plugin."""
    variants = {
        "qwen3_5": {
            "default": ({}, ["prefill+decode", "checkpoint"]),
            "drafts": (_drafts(3), ["prefill+verify", "checkpoint"]),
            "fp16-state": (
                {"mamba_ssm_cache_dtype": "float16", "enable_prefix_caching": False}
                | {"max_num_batched_tokens": 128, **_drafts(1)},
                ["prefill+verify"],
            ),
        },
        "qwen3_next": {
            # The CPU's vLLM only traces; on a GPU, this model is compiled by default.
            "compiled": ({} if gpu else {"enforce_eager": False}, ["prefill+decode", "checkpoint"]),
        },
        "kimi_linear": {
            "default": ({}, ["prefill+decode", "checkpoint"]),
            "drafts": (_drafts(3), ["prefill+verify"]),
        },
    }
    if not gpu:  # its compilation adds minutes on a GPU, and it shares Qwen3.5's layer
        variants["olmo_hybrid"] = {"default": ({}, ["prefill+decode"])}
    jobs = {}
    for model, configurations in variants.items():
        heads = (16, 32) if gpu else (2, 4) if model == "qwen3_next" else (1, 2)
        common = {"module": "vllm_generate", "model": model, "heads": heads}
        plain = f"vllm-{model}-plain"
        jobs[plain] = common | {"switch": 0, "options": {"enforce_eager": True}}
        for name, (options, steps) in configurations.items():
            own = {"switch": 1, "options": options, "steps": steps, "plain": plain}
            jobs[f"vllm-{model}-{name}"] = common | own
    if gpu:  # vLLM sizes its cache from the free memory, and runs made-up requests to do so
        options = {"kv_cache_memory_bytes": None, "gpu_memory_utilization": 0.2}
        default = jobs["vllm-qwen3_5-default"]
        jobs["vllm-qwen3_5-sized-cache"] = default | {"options": options, "alone": True}
    return jobs | {"sglang-layers": {"module": "sglang_layers", "switch": 1}}


# Decodes, and the lengths of the prompts beside them.
_BATCHES = {
    "1x8192": (0, [8192]),
    "1x2048": (0, [2048]),
    "8x1024": (0, [1024] * 8),
    "ragged": (0, [5000, 37, 1900, 255, 700, 300]),
    "64 decodes and 2048": (64, [2048]),
    "decode 1": (1, []),
    "decode 16": (16, []),
    "decode 64": (64, []),
}
_LAYERS = {
    "gdn-16-32": ("qwen3_5", (16, 32), list(_BATCHES)),
    "gdn-16-48": ("qwen3_5", (16, 48), ["1x8192", "decode 64"]),
    "gdn-4-16": ("qwen3_5", (4, 16), ["1x8192", "decode 16"]),
    "kda-32-32": ("kimi_linear", (32, 32), ["1x8192", "8x1024", "decode 1", "decode 64"]),
}


def timings():
    model = {"module": "vllm_time_model", "model": "half_of_qwen3_5_9b", "cache_bytes": 6 << 30}
    model |= {"prompts": [2048, 8192], "batches": [1, 64], "new_tokens": 64}
    jobs = {
        "vllm-time-model-plain": model | {"switch": 0},
        "vllm-time-model": model | {"switch": 1, "plain": "vllm-time-model-plain"},
    }
    for name, (architecture, heads, rows) in _LAYERS.items():
        jobs[f"vllm-time-{name}"] = {
            "module": "vllm_time_layer",
            "switch": 1,
            "model": architecture,
            "heads": heads,
            "cache_bytes": 2 << 30,
            "rows": {row: _BATCHES[row] for row in rows},
        }
    return jobs
