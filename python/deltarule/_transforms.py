"""A differentiable call under `torch.func`, whose transforms unwrap a Function's tensors for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from deltarule import _gradients
from deltarule._options import DIFFERENTIABLE, TENSORS


def _one_by_one(function: Any, size: int, in_dims: Sequence[Any], arguments: Sequence[Any]) -> Any:
    """`vmap` by a loop: parameters may be batched too, and a call has one set of those."""

    def sample(index: int) -> list[Any]:
        pairs = zip(arguments, in_dims, strict=True)
        return [x.select(dim, index) if isinstance(dim, int) else x for x, dim in pairs]

    samples = [function.apply(*sample(index)) for index in range(size)]
    results = tuple(None if xs[0] is None else torch.stack(xs) for xs in zip(*samples, strict=True))
    return results, tuple(None if result is None else 0 for result in results)


class Transformed(torch.autograd.Function):
    """Takes the settings, the options that only the forward has, and each of TENSORS."""

    @staticmethod
    def forward(settings: dict[str, Any], extras: dict[str, Any], *tensors: Any) -> Any:
        return _gradients.forward(tensors, settings | extras)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.settings = _gradients.backward_settings(inputs[0], inputs[1])
        ctx.set_materialize_grads(False)
        if (saved := output[-1]) is not None:
            ctx.mark_non_differentiable(saved)
        ctx.save_for_backward(saved, *inputs[2:])

    @staticmethod
    def backward(ctx: Any, *d_results: Tensor | None) -> Any:
        wanted = ctx.needs_input_grad[2 : 2 + len(DIFFERENTIABLE)]
        gradients = _Backward.apply(ctx.settings, wanted, *d_results[:-1], *ctx.saved_tensors)
        return None, None, *gradients, None

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[Any], *arguments: Any) -> Any:
        return _one_by_one(Transformed, info.batch_size, in_dims, arguments)


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(settings: dict[str, Any], wanted: Sequence[bool], *arguments: Any) -> Any:
        (*d_results, saved), tensors = arguments[: -len(TENSORS)], arguments[-len(TENSORS) :]
        gradients = _gradients.allocate_gradients(tensors, wanted)
        _gradients.backward(tensors, settings, d_results, gradients, saved)
        return tuple(gradients)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        """Nothing is needed to refuse."""

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise NotImplementedError("deltarule has no second derivatives")

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[Any], *arguments: Any) -> Any:
        return _one_by_one(_Backward, info.batch_size, in_dims, arguments)
