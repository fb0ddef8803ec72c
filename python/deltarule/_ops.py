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
    schema=f"({_TENSORS}, bool output_final_state, *, {_optional(SETTINGS)}) -> (Tensor, Tensor)",
)
def forward(*arguments: Any, **settings: Any) -> tuple[Tensor, Tensor]:
    """The final state is empty if it was not asked for."""
    return _run_forward(_gradients.forward, arguments, settings)


@forward.register_fake
def _forward_shapes(*arguments: Any, **settings: Any) -> tuple[Tensor, Tensor]:
    return _run_forward(_gradients.allocate_results, arguments, settings)


def _run_forward(run: Any, arguments: Sequence[Any], settings: Any) -> tuple[Tensor, Tensor]:
    *tensors, output_final_state = arguments
    out, state = run(tensors, settings | {"output_final_state": output_final_state})
    return out, out.new_empty(0, dtype=torch.float32) if state is None else state


@torch.library.custom_op(
    "deltarule::backward",
    mutates_args=(),
    schema=f"({_TENSORS}, Tensor? d_out, Tensor? d_final_state, bool[] wanted, *, "
    f"{_optional(SETTINGS)}) -> Tensor[]",
)
def backward(*arguments: Any, **settings: Any) -> list[Tensor]:
    """Returns only the wanted gradients."""
    *tensors, d_out, d_final_state, wanted = arguments
    gradients = _gradients.allocate_gradients(tensors, wanted)
    _gradients.backward(tensors, settings, d_out, d_final_state, gradients)
    return [gradient for gradient in gradients if gradient is not None]


@backward.register_fake
def _backward_shapes(*arguments: Any, **settings: Any) -> list[Tensor]:
    gradients = _gradients.allocate_gradients(arguments, arguments[-1])
    return [gradient for gradient in gradients if gradient is not None]


def recorded_backward(
    tensors: _gradients.Tensors,
    settings: dict[str, Any],
    d_out: Tensor | None,
    d_final_state: Tensor | None,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """A gradient or None for each of DIFFERENTIABLE, through the operator."""
    results = iter(backward(*tensors, d_out, d_final_state, list(wanted), **settings))
    return [next(results) if needed else None for needed in wanted]


def _save(ctx: Any, inputs: Sequence[Any], keyword_only_inputs: Any, output: Any) -> None:
    *tensors, ctx.has_final_state = inputs
    ctx.settings = keyword_only_inputs
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, d_out: Tensor | None, d_final_state: Tensor | None) -> Any:
    wanted = ctx.needs_input_grad[: len(DIFFERENTIABLE)]
    d_final_state = d_final_state if ctx.has_final_state else None
    gradients = recorded_backward(ctx.saved_tensors, ctx.settings, d_out, d_final_state, wanted)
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
