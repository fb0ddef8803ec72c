"""The other implementations, each called through its published package."""

from __future__ import annotations

import ctypes
import functools
import importlib
import importlib.metadata
import importlib.util
import inspect
import itertools
import os
import runpy
from pathlib import Path
from typing import Any

import torch

from bench.row import LOWEST_GATE, TOKEN_INPUTS, Inputs, Peer, Row, Run

# FLA would otherwise forward some calls to these two.
os.environ.update(FLA_FLASH_QLA="0", FLA_FLASH_KDA="0")

_GGML_CHUNKED = Path(__file__).parents[1] / "build" / "libggml-chunked.so"
_GATE_FLOOR = -5.0  # of the peers' bounded-gate modes
_FLA_OPERATORS = {"gdn": "gated_delta_rule", "kda": "kda", "gdn2": "gdn2"}


def _is_gpu_prefill(row: Row, *variants: str) -> bool:
    usual = row.dtype != torch.float32 and row.dims == (128, 128)
    return usual and row.device != "cpu" and max(row.lengths) > 8 and row.variant in variants


def _is_plain_gdn_forward(row: Row, inputs: Inputs) -> bool:
    plain = row.variant == "gdn" and row.dims == (128, 128) and not (row.fused or row.packed)
    return plain and row.device != "cpu" and row.layout == "kv" and not inputs["q"].requires_grad


def _is_bounded(row: Row) -> bool:
    return LOWEST_GATE[row.decay] > _GATE_FLOOR


def bounded_raw_gate(row: Row, inputs: Inputs) -> torch.Tensor:
    """What `_GATE_FLOOR * sigmoid` maps onto the row's decay, for peers that have no softplus."""
    decay = -torch.nn.functional.softplus(inputs["g"]) if row.fused else inputs["g"]
    return (decay / _GATE_FLOOR).logit(1e-12)


@functools.cache
def _offsets(row: Row, dtype: torch.dtype) -> torch.Tensor:
    """One tensor for all input sets, as for a model's layers. Peers cache their plans by it."""
    return torch.tensor([0, *itertools.accumulate(row.lengths)], dtype=dtype, device=row.device)


def _as_given(row: Row, inputs: Inputs, offset_type: torch.dtype) -> Inputs:
    """The keywords of a peer that takes our layouts."""
    keywords = {name: inputs[name] for name in (*TOKEN_INPUTS, "initial_state") if name in inputs}
    offsets = _offsets(row, offset_type) if row.packed else None
    return keywords | {"cu_seqlens": offsets, "output_final_state": True}


def _per_value_head(row: Row, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.repeat_interleave(row.heads[1] // row.heads[0], dim=2)


def _packed(
    row: Row, inputs: Inputs, offset_type: torch.dtype
) -> tuple[list[torch.Tensor], Inputs]:
    """[tokens, heads, ...] inputs, and keywords with their offsets and a [V, K] state."""
    offsets, state = _offsets(row, offset_type), inputs["initial_state"].mT.contiguous()
    keywords = {"cu_seqlens": offsets, "initial_state": state, "output_final_state": True}
    return [inputs[name].flatten(0, 1) for name in TOKEN_INPUTS if name in inputs], keywords


def _unpacked(inputs: Inputs, results: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return results[0].view(inputs["v"].shape), results[1].mT


def _fusions(row: Row, inputs: Inputs) -> Inputs:
    """FLA's keywords for the L2 norm and the softplus gate, which FlashInfer has adopted."""
    if not row.fused:
        return {}
    switches = {"use_qk_l2norm_in_kernel": True, "use_gate_in_kernel": True}
    return switches | {"A_log": inputs["a_log"], "dt_bias": inputs["dt_bias"].flatten()}


def fla(row: Row, inputs: Inputs) -> Run | None:
    if row.device == "cpu" or row.dtype == torch.float32:  # its fp32 products are TF32
        return None
    mode = "chunk" if max(row.lengths) > 8 else "fused_recurrent"
    operator = _FLA_OPERATORS[row.variant]
    function = getattr(importlib.import_module(f"fla.ops.{operator}"), f"{mode}_{operator}")
    keywords = _as_given(row, inputs, torch.int64) | {"state_v_first": row.layout == "vk"}
    if row.variant == "gdn2":
        keywords["b"] = keywords.pop("beta")
    if mode == "chunk" and row.variant != "gdn":
        keywords["safe_gate"] = _is_bounded(row) and not row.fused
    keywords |= _fusions(row, inputs)
    return lambda: function(**keywords)


def transformers(row: Row, inputs: Inputs) -> Run | None:
    if row.device != "cpu" or row.variant != "gdn" or row.layout != "kv" or row.fused:
        return None
    module = importlib.import_module("transformers.models.qwen3_5.modeling_qwen3_5")
    mode = "chunk" if max(row.lengths) > 1 else "recurrent"
    function = inspect.unwrap(getattr(module, f"torch_{mode}_gated_delta_rule"))
    q, k = (_per_value_head(row, inputs[name]) for name in ("q", "k"))
    rest = {name: inputs[name] for name in ("g", "beta", "initial_state")}
    return lambda: function(q, k, inputs["v"], **rest, output_final_state=True)


def flashinfer(row: Row, inputs: Inputs) -> Run | None:
    if not _is_gpu_prefill(row, "gdn") or inputs["q"].requires_grad:
        return None
    from flashinfer.gdn_prefill import chunk_gated_delta_rule

    (q, k, v, g, beta), keywords = _packed(row, inputs, torch.int64)
    keywords |= _fusions(row, inputs) | {"max_seqlen": max(row.lengths)}
    gate = g if row.fused else g.exp()  # its kernels read the decay itself
    return lambda: _unpacked(inputs, chunk_gated_delta_rule(q, k, v, gate, beta, **keywords))


def flash_qla(row: Row, inputs: Inputs) -> Run | None:
    if not _is_gpu_prefill(row, "gdn") or row.fused:
        return None
    from flash_qla import chunk_gated_delta_rule

    keywords = _as_given(row, inputs, torch.int32)
    return lambda: chunk_gated_delta_rule(**keywords)


def flash_kda(row: Row, inputs: Inputs) -> Run | None:
    """It always applies its own activations, so it gets their inverses, in bf16."""
    if not (_is_gpu_prefill(row, "kda") and _is_bounded(row) and row.dtype == torch.bfloat16):
        return None
    if inputs["q"].requires_grad:
        return None
    from flash_kda import fwd

    gate = bounded_raw_gate(row, inputs).to(row.dtype)
    beta, state = inputs["beta"].logit(1e-6).to(row.dtype), inputs["initial_state"].mT.contiguous()
    zeros = gate.new_zeros(gate.shape[2:], dtype=torch.float32)
    keywords = {"A_log": zeros[:, 0].clone(), "dt_bias": zeros, "lower_bound": _GATE_FLOOR}
    keywords |= {"initial_state": state, "cu_seqlens": inputs.get("cu_seqlens")}

    def run() -> tuple[torch.Tensor, torch.Tensor]:
        out, final_state = torch.empty_like(inputs["v"]), torch.empty_like(state)
        qkv = (inputs[name] for name in ("q", "k", "v"))
        fwd(*qkv, gate, beta, row.dims[0] ** -0.5, out, final_state=final_state, **keywords)
        return out, final_state.mT

    return run


def _cudnn(row: Row, inputs: Inputs, engine: str) -> Run:
    """Naming the engine keeps another from silently taking the calls that it declines."""
    from cudnn.linear_attention import ops

    function = ops.gated_delta_net if row.variant == "gdn" else ops.kimi_delta_attention
    changed = {name: _per_value_head(row, inputs[name]) for name in ("q", "k")}
    options: Inputs = {"plan_name": engine}
    if row.fused:
        changed["g"] = bounded_raw_gate(row, inputs)
        options |= {name: inputs[name] for name in ("a_log", "dt_bias")}
        options |= {"use_qk_l2norm_in_kernel": True, "safe_gate": True}
        options["gate_lower_bound"] = _GATE_FLOOR
    tensors, keywords = _packed(row, inputs | changed, torch.int32)
    return lambda: _unpacked(inputs, function(*tensors, **keywords, **options))


def cudnn_cuda(row: Row, inputs: Inputs) -> Run | None:
    """Its CUDA C++ engines for Hopper. They take bf16, and only KDA's forward has fusions."""
    if not _is_gpu_prefill(row, "gdn", "kda") or row.dtype != torch.bfloat16:
        return None
    fuses = row.variant == "kda" and _is_bounded(row) and not inputs["q"].requires_grad
    return _cudnn(row, inputs, f"{row.variant}_hopper_cuda") if fuses or not row.fused else None


def cudnn_cute(row: Row, inputs: Inputs) -> Run | None:
    """Its CuTe DSL engine for Hopper, which has only the plain forward of KDA in bf16."""
    if not _is_gpu_prefill(row, "kda") or row.dtype != torch.bfloat16 or row.fused:
        return None
    return None if inputs["q"].requires_grad else _cudnn(row, inputs, "kda_hopper")


def tilegym(mode: str, row: Row, inputs: Inputs) -> Run | None:
    """Its CUDA Tile C++ kernels, "recurrent" or "chunk". They need nvcc 13.3 to compile."""
    if not _is_plain_gdn_forward(row, inputs):
        return None
    operator = f"{mode}_gated_delta_rule"
    function = getattr(importlib.import_module(f"tilegym.ops.tilecpp.{operator}"), operator)
    tensors = [_per_value_head(row, inputs[name]) for name in ("q", "k")]
    tensors += [inputs[name] for name in ("v", "g", "beta")]
    return lambda: function(
        *tensors, initial_state=inputs["initial_state"], output_final_state=True
    )


def llama_cpp(row: Row, inputs: Inputs) -> Run | None:
    """Its chunked kernel, which `make test-ggml ARGS=--peer` builds. It gets any inputs as fp32."""
    if not _is_plain_gdn_forward(row, inputs):
        return None
    # Its heads are tiled. The first and the last, which the check samples, keep their places.
    order = torch.arange(row.heads[1]).view(row.heads[0], -1).T.flatten()
    tensors = [inputs["q"], inputs["k"], *(inputs[n][:, :, order] for n in ("v", "g", "beta"))]
    tensors = [x.float().contiguous() for x in (*tensors, inputs["initial_state"][:, order].mT)]
    function = ctypes.CDLL(str(_GGML_CHUNKED)).ggml_chunked
    function.argtypes = [ctypes.c_void_p, *[ctypes.c_int64] * 4, ctypes.c_void_p]
    function.restype = ctypes.c_bool

    def run() -> tuple[torch.Tensor, torch.Tensor] | None:
        out, state = torch.empty_like(tensors[2]), torch.empty_like(tensors[5])
        pointers = (ctypes.c_void_p * 8)(*(x.data_ptr() for x in (*tensors, out, state)))
        stream = torch.cuda.current_stream().cuda_stream
        return (out, state.mT) if function(pointers, *out.shape[:2], *row.heads, stream) else None

    return run if run() else None


PEERS = [
    Peer("FLA", fla, "fla", "fla-core"),
    Peer("transformers", transformers, "transformers", "transformers"),
    Peer("FlashInfer", flashinfer, "flashinfer", "flashinfer-python"),
    Peer("FlashQLA", flash_qla, "flash_qla", "flash-qla"),
    Peer("FlashKDA", flash_kda, "flash_kda", "tokenspeed-flashkda"),
    Peer("cuDNN", cudnn_cuda, "cudnn", "nvidia-cudnn-frontend"),
    Peer("cuDNN-CuTe", cudnn_cute, "cudnn", "nvidia-cudnn-frontend"),
    Peer("TileGym", functools.partial(tilegym, "recurrent"), "tilegym", "tilegym"),
    Peer("TileGym-chunk", functools.partial(tilegym, "chunk"), "tilegym", "tilegym"),
    Peer("llama.cpp", llama_cpp, library=_GGML_CHUNKED),
]


def load(path: Path) -> list[Peer]:
    """The peers that a user's Python file lists in `PEERS`."""
    peers = runpy.run_path(str(path)).get("PEERS")
    if not isinstance(peers, list) or not all(isinstance(peer, Peer) for peer in peers):
        raise SystemExit(f"{path}: expected PEERS, a list of bench.row.Peer")
    return peers


def choose(names: list[str] | None, file: Path | None) -> list[Peer]:
    """The peers of those names, or all: ours and those that `file` lists."""
    by_name = {peer.name.lower(): peer for peer in PEERS + (load(file) if file else [])}
    wanted = list(by_name) if names is None else [name.lower() for name in names]
    if unknown := set(wanted) - by_name.keys():
        raise SystemExit(
            f"--peers: expected some of {', '.join(by_name)}, got {', '.join(unknown)}"
        )
    return [by_name[name] for name in wanted]


def version(peer: Peer) -> str | None:
    """None if the peer is not installed."""
    if peer.module and importlib.util.find_spec(peer.module) is None:
        return None
    if peer.library and not peer.library.exists():
        return None
    found = importlib.metadata.distributions(name=peer.distribution or peer.name)
    return next((distribution.version for distribution in found), "(no version)")
