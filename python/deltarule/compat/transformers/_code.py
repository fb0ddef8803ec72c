"""Reads and copies transformers' functions."""

from __future__ import annotations

import ast
import functools
import hashlib
import inspect
import textwrap
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

Function = Callable[..., Any]

# Syntax that cannot change a result. A decorator shows as a function of its own, the wrapper.
_IGNORED = frozenset(("annotation", "returns", "decorator_list", "type_comment"))


def fingerprint(*functions: object) -> str:
    """A hash of the functions' syntax trees. Comments, docstrings and layout do not count."""
    return hashlib.sha256("\n".join(map(_tree_of, functions)).encode()).hexdigest()[:12]


def _tree_of(function: object) -> str:
    code = getattr(function, "__code__", None)  # given the function, inspect would unwrap it
    if code is None:
        return ""
    try:
        return _spell(ast.parse(textwrap.dedent(inspect.getsource(code))).body[0])
    except (OSError, SyntaxError):
        return "no source"


def _spell(node: object) -> str:
    """Like `ast.dump`, but the same in every version of Python."""
    if isinstance(node, list):
        return f"[{','.join(_spell(item) for item in node if not _is_docstring(item))}]"
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = (
        f"{name}={_spell(value)}"
        for name, value in ast.iter_fields(node)
        if name not in _IGNORED and value not in (None, [])
    )
    return f"{type(node).__name__}({','.join(fields)})"


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def reference_of(helper: Any) -> Any:
    """The PyTorch code behind the wrappers that let other kernels stand in for a helper.

    Any other wrapper stays, since it may compute something.
    """
    if hasattr(helper, "kernel_layer_name"):  # the kernels package holds it in a module
        helper = inspect.getclosurevars(type(helper).forward).nonlocals.get("func", helper)
    if (
        getattr(helper, "__globals__", {}).get("__name__")
        == "transformers.integrations.hub_kernels"
    ):
        return getattr(helper, "__wrapped__", helper)
    return helper


def with_globals(function: FunctionType, replaced: dict[str, Function]) -> FunctionType:
    """A copy of `function` that sees `replaced` among its globals."""
    namespace = function.__globals__ | replaced
    del namespace["__name__"]  # or torch.compile would look the globals up in that module
    return _copy(function, namespace, function.__closure__)


def decorated_like(function: Any, body: Function) -> Function:
    """`body`, inside copies of the wrappers that `function`'s decorators made."""
    wrapped = getattr(function, "__wrapped__", None)
    if wrapped is None:
        return functools.update_wrapper(body, function)
    cells = getattr(function, "__closure__", None) or ()
    if not any(cell.cell_contents is wrapped for cell in cells):
        raise ValueError(f"model: {function.__qualname__} has a decorator that hides its code")
    inner = CellType(decorated_like(wrapped, body))
    closure = tuple(inner if cell.cell_contents is wrapped else cell for cell in cells)
    return functools.update_wrapper(_copy(function, function.__globals__, closure), function)


def _copy(
    function: FunctionType, namespace: dict[str, Any], closure: tuple[CellType, ...] | None
) -> FunctionType:
    # torch.compile files its graphs by code object, so the copy gets its own.
    code = function.__code__.replace()
    copy = FunctionType(code, namespace, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def keywords_read_by(function: Function) -> frozenset[str]:
    """Its parameters, and every string with which it could look into its `**kwargs`."""
    constants = getattr(getattr(function, "__code__", None), "co_consts", ())
    strings = (constant for constant in constants if isinstance(constant, str))
    return frozenset((*inspect.signature(function).parameters, *strings))
