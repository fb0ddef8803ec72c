"""A job that holds the plugin to SGLang's own layers, back ends and pools, without its scheduler.

SGLang's test kit stands in for the model runner. Each model's layer runs the same steps twice, on
pools of its own: as it is, and once the plugin's hook has taken it. It runs on the CPU, since
SGLang's compiled GPU kernels need another PyTorch.
"""

import contextlib
import importlib
import logging
from types import SimpleNamespace
from unittest import mock

import torch
from sglang.srt.layers.attention.hybrid_linear_attn_backend import HybridLinearAttnBackend
from sglang.srt.layers.attention.linear import gdn_backend, kda_backend, selection
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.models import kimi_linear, qwen3_5, qwen3_next
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import get_model, get_parallel
from sglang.test.kits.attention_unittest.attention_methods import gdn_attention as gdn_kit
from sglang.test.kits.attention_unittest.attention_methods import kda_attention as kda_kit

from tests.engines import interpreter, jobs, models

DEVICE, DTYPE = "cpu", torch.float16  # Triton's interpreter has no bfloat16
HIDDEN, HEAD, SLOTS, CONTEXT = 64, 64, 8, 256
# Of relative errors between the two, and of the control.
BOUND, CONTROL = 5e-3, 0.1
ALONE = SimpleNamespace(world_size=1, rank_in_group=0)

# Each sequence's (tokens so far, new tokens, slot that the prefix cache wants filled).
STEPS = [
    ("prefill", ForwardMode.EXTEND, [(0, 3, None), (0, 70, 5), (0, 64, 6)]),
    ("decode", ForwardMode.DECODE, [(3, 1, None), (70, 1, 7), (64, 1, None)]),
    ("mixed", ForwardMode.MIXED, [(4, 20, None), (71, 1, None)]),
    ("prefill on a graph's tables", ForwardMode.EXTEND, [(24, 5, None), (72, 66, 8)]),
]


def qwen_config():
    return SimpleNamespace(
        hidden_size=HIDDEN,
        hidden_act="silu",
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=HEAD,
        linear_value_head_dim=HEAD,
        linear_conv_kernel_dim=4,
        output_gate_type=None,
        rms_norm_eps=1e-6,
        torch_dtype=DTYPE,
        model_type="qwen3_5_text",
    )


def kimi_layer(**options):
    sizes = {"head_dim": HEAD, "num_heads": 1, "short_conv_kernel_size": 4}
    config = SimpleNamespace(linear_attn_config=sizes, dtype=DTYPE, torch_dtype=DTYPE)
    return kimi_linear.KimiDeltaAttention(0, HIDDEN, config, **options)


LAYERS = {
    "Qwen3.5": lambda: qwen3_5.Qwen3_5GatedDeltaNet(qwen_config(), 0),
    "Qwen3-Next": lambda: qwen3_next.Qwen3GatedDeltaNet(qwen_config(), 0),
    "Kimi Linear": kimi_layer,
    "Ling": lambda: kimi_layer(no_kda_lora=True, safe_gate=True, lower_bound=-5.0),
}


class Engine:
    """A layer with its back end and pools."""

    def __init__(self, build, switched):
        self.is_kda = build in (LAYERS["Kimi Linear"], LAYERS["Ling"])
        self.kit = kda_kit if self.is_kda else gdn_kit
        self.runner = self.new_runner()
        torch.set_default_dtype(DTYPE)
        self.layer = build()
        torch.set_default_dtype(torch.float32)
        models.seed(self.layer)
        # The hook takes the layers that it finds in the runner's model.
        self.runner.model = torch.nn.ModuleList([self.layer] if switched else [])
        kernels = selection.select_linear_attn_backends(
            launch=selection.LinearAttnLaunch.from_published(),
            model=selection.LinearAttnModelFacts(family=selection.LinearAttnFamily.OTHER),
            platform=selection.LinearAttnPlatformFacts.probe(),
        )
        backend = kda_backend.KDAAttnBackend if self.is_kda else gdn_backend.GDNAttnBackend
        with get_model().override(linear_attn_backends=kernels):
            self.linear = backend(self.runner)
        self.hybrid = HybridLinearAttnBackend(mock.MagicMock(), self.linear, full_attn_layers=[])
        self.cache = self.linear.state_layer_cache(0)

    def case(self, mode, sequences):
        return (kda_kit.KDAAttentionCase if self.is_kda else gdn_kit.GDNAttentionCase)(
            name="step",
            backend="triton",
            forward_mode=mode,
            num_k_heads=1 if self.is_kda else 2,
            num_v_heads=1 if self.is_kda else 4,
            page_size=1,
            prefix_lens=tuple(past for past, _, _ in sequences),
            extend_lens=tuple(new for _, new, _ in sequences),
        )

    def new_runner(self):
        kit = self.kit
        if self.is_kda:
            runner, config = kit.MockKDAModelRunner, kit.TinyKDAModelConfig
            shape, width = kit.KimiLinearStateShape, "conv_kernel_size"
        else:
            runner, config = kit.MockGDNModelRunner, kit.TinyGDNModelConfig
            shape, width = kit.Mamba2StateShape, "conv_kernel"
        create = shape.create  # the kit's convolutions have width 2
        with mock.patch.object(shape, "create", lambda **sizes: create(**sizes | {width: 4})):
            return runner(
                case=self.case(*STEPS[0][1:]),
                model_config=config(num_heads=1, head_dim=HEAD, context_len=CONTEXT),
                dtype=DTYPE,
                device=DEVICE,
                max_context_len=CONTEXT,
                runner_batch_size=SLOTS,
                **dict.fromkeys(("head_dim", "head_k_dim", "head_v_dim"), HEAD),
            )

    def step(self, name, mode, sequences, hidden):
        case = self.case(mode, sequences)
        batch = self.kit._make_forward_batch(
            case, self.runner, max_context_len=CONTEXT, device=DEVICE
        )
        targets = torch.tensor([slot or 0 for _, _, slot in sequences], device=DEVICE)
        batch.mamba_track_indices, batch.mamba_track_mask = targets, targets > 0
        batch.mamba_track_seqlens = torch.tensor(case.seq_lens, device=DEVICE)
        if "graph" in name and "forward" in vars(self.layer):
            with self.tracking_in_graphs():
                self.linear.init_prefill_graph_metadata(batch)
        else:
            self.linear.init_forward_metadata(batch)
        with forward_context(ForwardContext(attn_backend=self.hybrid)):
            out = (
                self.layer(hidden, None, batch, None) if self.is_kda else self.layer(hidden, batch)
            )
        return {
            "output": out,
            "states": self.cache.temporal[1:],
            "histories": self.cache.conv[0][1:],
        }

    @contextlib.contextmanager
    def tracking_in_graphs(self):
        module = kda_backend if self.is_kda else gdn_backend
        execution = mock.Mock(wraps=module.get_exec())
        execution.mamba = SimpleNamespace(enable_mamba_extra_buffer=True)
        with mock.patch.object(module, "get_exec", lambda: execution):
            yield


def error(ours, theirs):
    return ((ours.double() - theirs.double()).norm() / theirs.double().norm()).item()


def compare(build):
    """The largest error of any result of any step, and that of a decode whose states were lost."""
    plain, switched = Engine(build, False), Engine(build, True)
    assert "forward" in vars(switched.layer), "the plugin did not take the layer"
    errors = {}
    for name, mode, sequences in STEPS:
        hidden = torch.randn(sum(new for _, new, _ in sequences), HIDDEN).to(DEVICE, DTYPE)
        theirs = plain.step(name, mode, sequences, hidden)
        if mode.is_decode():
            pools = switched.cache.temporal, switched.cache.conv[0]
            saved = [pool.clone() for pool in pools]
            pools[0].zero_()
            control = error(
                switched.step(name, mode, sequences, hidden)["output"], theirs["output"]
            )
            for pool, values in zip(pools, saved, strict=True):
                pool.copy_(values)
        ours = switched.step(name, mode, sequences, hidden)
        errors |= {f"{name}: {key}": error(ours[key], theirs[key]) for key in ours}
    return errors, control


@torch.inference_mode()
def main(_):
    logging.basicConfig(level=logging.INFO)
    load_plugins()
    torch.manual_seed(0)
    interpreter.prepare("sglang.kernels.ops.attention.fla")
    importlib.import_module("deltarule.engines._support").device_obstacle = lambda _: None
    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.cpu.device = contextlib.nullcontext
    lines, unmet = [], []
    for name, build in LAYERS.items():
        with get_parallel().override(
            tp_group=ALONE, attn_tp_group=ALONE, attn_tp_rank=0, tp_rank=0
        ):
            errors, control = compare(build)
        print(name, errors, control)
        lines.append(f"{name}: largest error {max(errors.values()):.1e}; control {control:.1e}")
        unmet += [f"{name}'s {key} agree" for key, value in errors.items() if not value < BOUND]
        unmet += [] if control > CONTROL else [f"{name}'s control fails"]
    return {"lines": lines, "unmet": unmet}


if __name__ == "__main__":
    jobs.serve(main)
