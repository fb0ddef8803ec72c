"""Starts vLLM in this process on a seeded model, and feeds it step by step."""

import itertools
import json
import tempfile
from pathlib import Path

import torch
from vllm import LLM, ModelRegistry, SamplingParams
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins

from tests.engines import models

ON_GPU = current_platform.is_cuda()

_ids = itertools.count()


def start(config, **options):
    folder = Path(tempfile.mkdtemp())
    (folder / "config.json").write_text(json.dumps(config))
    load_general_plugins()
    # Spares vLLM the subprocess in which it would look at the class.
    (architecture,) = config["architectures"]
    ModelRegistry.register_model(architecture, ModelRegistry.models[architecture].load_model_cls())
    defaults = {
        "load_format": "seeded",
        "skip_tokenizer_init": True,
        "gpu_memory_utilization": 0.02,  # engines share the device; each names its cache's size
        # Tuning and compiling ahead what the run may never use takes minutes.
        "kernel_config": {
            "enable_flashinfer_autotune": False,
            "enable_cutedsl_warmup": False,
            "enable_jit_warmup": False,
        },
    }
    if not ON_GPU:  # Triton's interpreter has no bfloat16
        defaults |= {"dtype": "float16", "enforce_eager": True}
        defaults |= {"compilation_config": {"custom_ops": ["none"]}}
    llm = LLM(str(folder), **defaults | options)
    if not ON_GPU and not llm.model_config.enforce_eager:
        # On a CPU, the first step is the one that is traced, and a size of 1 would be built in.
        submit(llm, random_prompt(8), 1)
        finish(llm)
    return llm


def submit(llm, prompt, new_tokens, logprobs=None):
    sampling = SamplingParams(
        temperature=0, max_tokens=new_tokens, logprobs=logprobs, detokenize=False, ignore_eos=True
    )
    llm.llm_engine.add_request(str(next(_ids)), {"prompt_token_ids": prompt}, sampling)


def random_prompt(length):
    return torch.randint(models.VOCABULARY, (length,)).tolist()


def finish(llm):
    """Steps until no request is left, and returns those that ended meanwhile."""
    outputs = []
    while llm.llm_engine.has_unfinished_requests():
        outputs += step(llm)
    return outputs


def step(llm):
    return [output for output in llm.llm_engine.step() if output.finished]


def delta_rule_layers(llm):
    layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context
    return [layer for layer in layers.values() if hasattr(layer, "A_log")]
