"""A second vLLM plugin, for the proof itself: seeded weights, and what a CPU needs."""

from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.platforms import current_platform

from tests.engines import models


class SeededLoader(DummyModelLoader):
    def load_weights(self, model, model_config):
        models.seed(model)


def register():
    register_model_loader("seeded")(SeededLoader)
    if current_platform.is_cpu():
        from tests.engines import vllm_on_cpu

        vllm_on_cpu.install()
    # The models have no experts, which only this bookkeeping minds.
    from vllm.model_executor.models.qwen3_next import Qwen3NextForCausalLM

    Qwen3NextForCausalLM.set_moe_parameters = _without_experts


def _without_experts(model):
    model.moe_layers, model.num_moe_layers = [], 0
