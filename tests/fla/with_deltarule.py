"""A pytest plug-in that runs flash-linear-attention's own tests of its operators on our drop-ins.

    PYTHONPATH=tests/fla python -m pytest -p with_deltarule <its checkout>/tests/ops/test_gdn.py

Tests that call none of those operators are left out, and so are those of FLA's inner kernels
and its other back ends.
"""

from __future__ import annotations

import importlib.util
import inspect
import os
import re
import sys
from typing import Any
from unittest import mock

import pytest
import torch

from deltarule.compat import fla

os.environ["FLA_DISABLE_BACKEND_DISPATCH"] = "1"  # or its tests skip grouped heads

_OPERATORS = frozenset(fla.__all__) - {"register"}
_NOT_OURS = ("flash_qla", "flash_kda", "ascend", "wy_repr")


def _calls_an_operator(item: Any) -> bool:
    names = re.findall(r"\w+", inspect.getsource(item.function))
    is_of_another = any(word in item.name for word in _NOT_OURS)
    return not is_of_another and any(name in _OPERATORS for name in names)


def _product_by_tokens(q: torch.Tensor, **keywords: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """FLA's token loop, in place of its chunked reference."""
    from fla.ops.gated_delta_product import naive_recurrent_gated_delta_product

    keywords = {"scale": q.shape[-1] ** -0.5, "cu_seqlens": None} | keywords
    out, state = naive_recurrent_gated_delta_product(q, **keywords)
    return out.to(q.dtype), state


def pytest_configure() -> None:
    """Older tests import an inner kernel that 0.6.2 has moved. Those that use it are left out."""
    name = "fla.ops.gated_delta_rule.wy_fast"
    if importlib.util.find_spec(name) is None:
        sys.modules[name] = mock.Mock()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[Any]) -> None:
    config.hook.pytest_deselected(items=[item for item in items if not _calls_an_operator(item)])
    items[:] = filter(_calls_an_operator, items)
    for item in items:
        for name in vars(item.module).keys() & _OPERATORS:
            setattr(item.module, name, getattr(fla, name))
        if not torch.cuda.is_available():
            item.module.device = "cpu"
            if hasattr(item.module, "chunk_gated_delta_product_ref"):  # that one needs Triton
                item.module.chunk_gated_delta_product_ref = _product_by_tokens
            marks = item.own_markers
            marks[:] = [mark for mark in marks if mark.kwargs.get("reason") != "CUDA required"]
