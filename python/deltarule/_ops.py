"""The operators that `torch.compile` and `torch.export` record: `torch.ops.deltarule.*`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from deltarule import _eager, _gradients
from deltarule._options import DIFFERENTIABLE, INPUTS, SCALARS, SETTINGS, TENSORS


def _optional(types: Mapping[str, str]) -> str:
    return ", ".join(f"{kind}? {name}=None" for name, kind in types.items())


_TENSORS = ", ".join(f"Tensor{'' if name in INPUTS[:3] else '?'} {name}" for name in TENSORS)


@torch.library.custom_op(
    "deltarule::forward",
    mutates_args=(),
    schema=f"({_TENSORS}, bool output_final_state, *, bool saves=False, {_optional(SETTINGS)}) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
)
def forward(*arguments: Any, **settings: Any) -> tuple[Tensor, ...]:
    """Those of `_gradients.Results` that the call does not have are empty."""
    return _run_forward(_gradients.forward, arguments, settings)


@forward.register_fake
def _forward_shapes(*arguments: Any, **settings: Any) -> tuple[Tensor, ...]:
    return _run_forward(_gradients.allocate_results, arguments, settings)


def _run_forward(run: Any, arguments: Sequence[Any], settings: Any) -> tuple[Tensor, ...]:
    *tensors, output_final_state = arguments
    out, *states = run(tensors, settings | {"output_final_state": output_final_state})
    return out, *(out.new_empty(0, dtype=torch.float32) if x is None else x for x in states)


@torch.library.custom_op(
    "deltarule::backward",
    mutates_args=(),
    schema=f"({_TENSORS}, Tensor? saved, Tensor?[] d_results, bool[] wanted, *, "
    f"{_optional(SETTINGS)}) -> Tensor[]",
)
def backward(*arguments: Any, **settings: Any) -> list[Tensor]:
    """Returns only the wanted gradients."""
    *tensors, saved, d_results, wanted = arguments
    gradients = _gradients.allocate_gradients(tensors, wanted)
    _gradients.backward(tensors, settings, d_results, gradients, saved)
    return [gradient for gradient in gradients if gradient is not None]


@backward.register_fake
def _backward_shapes(*arguments: Any, **settings: Any) -> list[Tensor]:
    gradients = _gradients.allocate_gradients(arguments, arguments[-1])
    return [gradient for gradient in gradients if gradient is not None]


def recorded_backward(
    tensors: _gradients.Tensors,
    settings: dict[str, Any],
    d_results: Sequence[Tensor | None],
    wanted: Sequence[bool],
    saved: Tensor | None,
) -> list[Tensor | None]:
    """A gradient or None for each of DIFFERENTIABLE, through the operator."""
    results = iter(backward(*tensors, saved, list(d_results), list(wanted), **settings))
    return [next(results) if needed else None for needed in wanted]


def _save(ctx: Any, inputs: Sequence[Any], keyword_only_inputs: Any, output: Any) -> None:
    *tensors, ctx.has_final_state = inputs
    ctx.settings = {name: x for name, x in keyword_only_inputs.items() if name in SETTINGS}
    ctx.set_materialize_grads(False)
    saved = output[-1]
    ctx.mark_non_differentiable(saved)
    ctx.save_for_backward(saved if saved.numel() > 0 else None, *tensors)


def _differentiate(ctx: Any, d_out: Tensor | None, d_state: Any, d_history: Any, _: Any) -> Any:
    saved, *tensors = ctx.saved_tensors
    wanted = ctx.needs_input_grad[: len(DIFFERENTIABLE)]
    if not ctx.has_final_state:
        d_state = None
    if not ctx.has_final_state or tensors[TENSORS.index("conv_state")] is None:
        d_history = None
    gradients = recorded_backward(tensors, ctx.settings, (d_out, d_state, d_history), wanted, saved)
    return *gradients, None, None


def _refuse_second_derivative(ctx: Any, *gradients: Any) -> None:
    raise NotImplementedError("deltarule has no second derivatives")


forward.register_autograd(_differentiate, setup_context=_save)
backward.register_autograd(_refuse_second_derivative)


@torch.library.custom_op(
    "deltarule::forward_into",
    mutates_args=("written",),
    schema=f"(Tensor[] read, Tensor(a!)[] written, str names, *, {_optional(SCALARS)}) -> ()",
)
def forward_into(read: list[Tensor], written: list[Tensor], names: str, **settings: Any) -> None:
    """Any call without a gradient. `names` has a word for each tensor: its keywords, with "="."""
    options = {
        keyword: tensor
        for word, tensor in zip(names.split(), (*read, *written), strict=True)
        for keyword in word.split("=")
    }
    q, k, v, g, beta, w = (options.pop(name, None) for name in INPUTS)
    _eager.forward((q, k, v, g, beta, w), options | settings)
