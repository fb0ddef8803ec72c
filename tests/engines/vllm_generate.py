"""A job that generates with vLLM. With the plugin, it does so again as a control that forgets."""

import collections
import dataclasses
import os
import random
import sys

import torch

from tests.engines import jobs, models, vllm_engine
from tests.engines.vllm_engine import ON_GPU


def generate(llm):
    """Requests arrive while others decode, and the last extend earlier prompts."""
    generator = random.Random(0)

    def tokens(count):
        return generator.choices(range(models.COMMON_TOKENS), k=count)

    lengths = (70, 5, 1, 2600, 4, 2, 900, 1500) if ON_GPU else (20, 1, 4, 270)
    prompts = [tokens(length) for length in lengths]
    new_tokens, outputs = (24 if ON_GPU else 6), []
    # Beside drafts, vLLM's scheduler pads a prompt of one token, and its own result is then wrong.
    for prompt in sorted(prompts, key=lambda prompt: len(prompt) > 1):
        vllm_engine.submit(llm, prompt, new_tokens, logprobs=10)
        outputs += vllm_engine.step(llm)
    outputs += vllm_engine.finish(llm)
    for prompt in prompts[-2 if ON_GPU else -1 :]:
        prompts.append(prompt + tokens(9))
        vllm_engine.submit(llm, prompts[-1], new_tokens, logprobs=10)
    outputs += vllm_engine.finish(llm)
    outputs.sort(key=lambda output: prompts.index(output.prompt_token_ids))
    return [
        {
            "cached": output.num_cached_tokens,
            "tokens": list(output.outputs[0].token_ids),
            "logprobs": [
                {token: entry.logprob for token, entry in position.items()}
                for position in output.outputs[0].logprobs
            ],
        }
        for output in outputs
    ]


def kinds_of(step):
    kinds = {
        "prefill": step.num_prefills,
        "decode": step.num_decodes,
        "verify": step.num_spec_decodes,
        "checkpoint": step.checkpoint is not None,
    }
    return "+".join(kind for kind, present in kinds.items() if present)


def with_plugin(llm):
    from deltarule.engines import _vllm_layers

    run_step, steps = _vllm_layers.run_step, collections.Counter()

    def counted(step, *args, **kwargs):  # replays of whole graphs do not come here
        steps[kinds_of(step)] += 1
        run_step(step, *args, **kwargs)

    def forgetful(step, *args, **kwargs):
        if step.num_prefills:
            fresh = torch.zeros_like(step.has_initial_state)
            fresh[: step.num_decodes] = True
            step = dataclasses.replace(step, has_initial_state=fresh)
        run_step(step, *args, **kwargs)

    _vllm_layers.run_step = counted
    result = {"requests": generate(llm), "steps": steps}
    counters = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
    result["accepted"] = counters.get("vllm:spec_decode_num_accepted_tokens", 0)
    llm.reset_prefix_cache()
    _vllm_layers.run_step = forgetful
    return result | {"control": generate(llm)}


def main(job):
    options = {
        "max_model_len": 4096 if ON_GPU else 1024,
        "max_num_seqs": 8,
        "max_num_batched_tokens": 2048 if ON_GPU else 320,
        "kv_cache_memory_bytes": 1 << 30 if ON_GPU else 128 << 20,
        "disable_log_stats": False,
    }
    if job["model"] == "kimi_linear":
        options["block_size"] = 256  # it has no attention layer to choose one
    config = getattr(models, job["model"])(*job["heads"])
    llm = vllm_engine.start(config, **options | job["options"])
    switched = os.environ["DELTARULE"] == "1"
    result = with_plugin(llm) if switched else {"requests": generate(llm)}
    return result | {"loaded": "deltarule" in sys.modules, "dtype": str(llm.model_config.dtype)}


if __name__ == "__main__":
    jobs.serve(main)
