"""A job that times vLLM as a whole, with its defaults: CUDA graphs and prefix caching."""

import statistics
import time

from tests.engines import jobs, models, vllm_engine
from tests.engines.vllm_engine import random_prompt


def first_token_ms(llm, length):
    vllm_engine.submit(llm, random_prompt(length), 1)
    start = time.perf_counter()
    vllm_engine.finish(llm)
    return 1e3 * (time.perf_counter() - start)


def tokens_a_second(llm, batch, new_tokens):
    for _ in range(batch):
        vllm_engine.submit(llm, random_prompt(16), new_tokens)
    start = time.perf_counter()
    vllm_engine.finish(llm)
    return batch * new_tokens / (time.perf_counter() - start)


def rows(llm, job, repeats):
    def median(function, *args):
        return statistics.median(function(llm, *args) for _ in range(repeats))

    return {
        f"ms to the first token after {length}": median(first_token_ms, length)
        for length in job["prompts"]
    } | {
        f"tokens a second, batch {batch}": median(tokens_a_second, batch, job["new_tokens"])
        for batch in job["batches"]
    }


def prepare(job):
    llm = vllm_engine.start(
        getattr(models, job["model"])(*job.get("heads", ())),
        max_model_len=max(job["prompts"]) + 256,
        max_num_seqs=max(job["batches"]),
        max_num_batched_tokens=max(job["prompts"]),
        kv_cache_memory_bytes=job["cache_bytes"],
    )
    rows(llm, job, 1)
    return llm, job


if __name__ == "__main__":
    jobs.serve(prepare, lambda prepared: rows(*prepared, 5))
