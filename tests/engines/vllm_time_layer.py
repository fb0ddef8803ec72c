"""A job that times one layer between its projections, vLLM's and ours, at real engine steps."""

import contextlib
import copy
import statistics
import time
from unittest import mock

import torch
from vllm.forward_context import get_forward_context

from tests.engines import jobs, models, vllm_engine
from tests.engines.vllm_engine import ON_GPU, random_prompt

REPEATS = 11 if ON_GPU else 1
BEYOND_L2_BYTES = 128 << 20 if ON_GPU else 0
MOST_SLOTS = 129


def device_us(run, in_graph):
    if not ON_GPU:
        return float("nan")
    if in_graph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run()
        run = graph.replay
    times = []
    for _ in range(REPEATS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(8_000_000)  # the host gets ahead
        start.record()
        run()
        end.record()
        end.synchronize()
        times.append(1e3 * start.elapsed_time(end))
    return statistics.median(times)


def host_us(run):
    times = []
    for _ in range(REPEATS):
        if ON_GPU:
            torch.cuda.synchronize()
        start = time.perf_counter()
        run()
        times.append(1e6 * (time.perf_counter() - start))
    return statistics.median(times)


def variations(step, pool):
    """Decodes take other slots in turn, so that their states come from memory."""
    if step.num_prefills:
        return [step]
    batch = step.num_decodes
    count = max(2, BEYOND_L2_BYTES // (batch * pool[0].nbytes))
    steps = []
    for slots in torch.arange(1, 1 + count * batch, device=pool.device).int().split(batch):
        steps.append(copy.copy(step))
        steps[-1].non_spec_state_indices_tensor = slots.clone()
    assert count * batch < min(MOST_SLOTS, len(pool))
    return steps


class Timer:
    """Stands in for the method that holds the layer's work, and times the wanted step."""

    def __init__(self, llm):
        self.llm, self.layer = llm, vllm_engine.delta_rule_layers(llm)[0]
        assert self.layer.deltarule_obstacle is None, self.layer.deltarule_obstacle
        self.is_qwen = hasattr(self.layer, "forward_cuda")
        name = "forward_cuda" if self.is_qwen else "_forward"
        self.method = getattr(self.layer, name)
        setattr(self.layer, name, self.intercept)
        if self.is_qwen:
            self.layer._forward_method, self.layer._ba_stream = self.intercept, None
        self.wanted, self.result, self.warming = None, None, True

    def intercept(self, *args, **kwargs):
        step = get_forward_context().attn_metadata[self.layer.prefix]
        if (step.num_decodes, step.num_prefill_tokens) == self.wanted:
            self.wanted = None
            with self.pools_restored(), self.without_projections(*args):
                self.result = {
                    name: self.time(step, obstacle, lambda: self.method(*args, **kwargs))
                    for name, obstacle in (("vllm", "it is being timed"), ("ours", None))
                }
        return self.method(*args, **kwargs)

    @contextlib.contextmanager
    def pools_restored(self):
        """The slots that the timing borrows may hold other layers' pages."""
        pools = [pool[:MOST_SLOTS] for pool in self.layer.kv_cache]
        saved = [pool.clone() for pool in pools]
        yield
        for pool, values in zip(pools, saved, strict=True):
            pool.copy_(values)

    @contextlib.contextmanager
    def without_projections(self, *args):
        with contextlib.ExitStack() as stack:
            if self.is_qwen:
                layer = self.layer
                results = {part: part(args[0]) for part in (layer.in_proj_qkvz, layer.in_proj_ba)}
                for part, result in (results | {layer.out_proj: (None, None)}).items():
                    stack.enter_context(mock.patch.object(part, "forward", lambda _, r=result: r))
            yield

    def time(self, step, obstacle, call):
        self.layer.deltarule_obstacle = obstacle
        metadata = get_forward_context().attn_metadata
        steps = variations(step, self.layer.kv_cache[1])

        def run():
            for variation in steps:
                metadata[self.layer.prefix] = variation
                call()
            metadata[self.layer.prefix] = step

        run()
        if self.warming:
            return None
        # vLLM replays graphs of decodes, and runs this part of a prefill eagerly.
        device = device_us(run, in_graph=not step.num_prefills)
        return {"device": device / len(steps), "host": host_us(run) / len(steps)}

    def row(self, decodes, prompts):
        self.wanted = decodes, sum(prompts)
        for _ in range(decodes):
            vllm_engine.submit(self.llm, random_prompt(2), 4)
        if decodes:
            vllm_engine.step(self.llm)
        for length in prompts:
            vllm_engine.submit(self.llm, random_prompt(length), 1)
        vllm_engine.finish(self.llm)
        assert self.wanted is None, f"vLLM ran no step with {self.wanted}"
        return self.result


def prepare(job):
    longest = max(decodes + sum(prompts) for decodes, prompts in job["rows"].values())
    llm = vllm_engine.start(
        getattr(models, job["model"])(*job["heads"]),
        max_model_len=longest + 256,
        max_num_seqs=72,
        max_num_batched_tokens=max(longest, 256),
        kv_cache_memory_bytes=job["cache_bytes"],
        enforce_eager=True,
        enable_prefix_caching=False,
        async_scheduling=False,
    )
    timer = Timer(llm)
    measure((timer, job))
    timer.warming = False
    return timer, job


def measure(prepared):
    timer, job = prepared
    return {name: timer.row(*batch) for name, batch in job["rows"].items()}


if __name__ == "__main__":
    jobs.serve(prepare, measure)
