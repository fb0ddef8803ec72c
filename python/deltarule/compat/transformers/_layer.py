"""A patched layer's class, whose forward picks the way that each call runs.

The patch is a subclass, and holds nothing of any one layer. So copies, pickles and DataParallel's
replicas stay patched, and each runs its own weights.
"""

from __future__ import annotations

import functools
import inspect
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from deltarule.compat.transformers import _code, _fla_layers, _fused, _known, _packing, _recurrence
from deltarule.compat.transformers._code import Function

_HELPERS = (*_recurrence.NAMES, *_packing.CONVOLUTIONS, "causal_conv1d_update", "l2norm")


class _Forward:
    """What replaces the body of a layer's forward. Its decorators stay around it."""

    def __init__(self, body: FunctionType, helpers: dict[str, Function]) -> None:
        references = {name: _code.reference_of(helper) for name, helper in helpers.items()}
        found = _code.fingerprint(body)
        self.reason = (
            "" if found in _known.LAYERS else _known.unrecognised(body.__qualname__, found)
        )
        for name, reference in references.items():
            if (helper := _code.fingerprint(reference)) not in _known.HELPERS:
                self.reason = self.reason or _known.unrecognised(name, helper)
        self.family = None if self.reason else _known.LAYERS[found]

        replaced, self.keywords = {}, frozenset[str]()
        for name, reference in references.items():
            if name in _recurrence.NAMES:
                if self.reason:
                    _recurrence.check(name, reference)
                replaced[name] = _recurrence.replacement(reference)
                self.keywords |= _recurrence.keywords_of(reference)
            elif name in _packing.CONVOLUTIONS and self.family:
                replaced[name] = _packing.keeping_documents_apart(name, helpers[name])
                self.keywords |= _code.keywords_read_by(reference)
        self.own = _code.with_globals(body, replaced)
        self.names = body.__code__.co_varnames[1 : body.__code__.co_argcount]
        self.keywords -= set(self.names)

    def __call__(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = dict(zip(self.names, args, strict=False), **kwargs)
        if len(call) == len(args) + len(kwargs):  # or else it is for Python to refuse
            if not _packing.KEYWORDS.isdisjoint(call):
                return self._run_packed(layer, call)
            if self._can_fuse(layer, call):
                return self._run_fused(layer, call, None)
        return self.own(layer, *args, **kwargs)

    def _can_fuse(self, layer: Any, call: dict[str, Any]) -> bool:
        cache = call.get(self.names[1])
        return (
            self.family is not None
            and _fused.takes_call(call["hidden_states"])
            and self.keywords.isdisjoint(call)
            and not _fused.obstacle(self.family, layer, cache)
            and not _fused.continues_with_gradients(layer, cache)
        )

    def _run_fused(self, layer: Any, call: dict[str, Any], offsets: Tensor | None) -> Any:
        assert self.family is not None
        mask_padding = self.own.__globals__["apply_mask_to_padding_states"]
        x = mask_padding(call["hidden_states"], call.get("attention_mask"))
        return _fused.run(self.family, layer, x, call.get(self.names[1]), offsets)

    def _run_packed(self, layer: Any, call: dict[str, Any]) -> Any:
        offsets = _packing.pop_offsets(call)
        if offsets is None:
            return self(layer, (), call)
        shape = call["hidden_states"].shape[:2]
        call = _packing.in_one_row(call)
        if self.family is None:  # there is no telling where its code mixes tokens
            out = _packing.run_one_by_one(functools.partial(self.own, layer), call, offsets)
        elif self._can_fuse(layer, call):
            out = self._run_fused(layer, call, offsets)
        else:
            out = self.own(layer, **call, deltarule_offsets=offsets)
        return out.reshape(*shape, -1)


def _body_of(kind: type) -> Any:
    """The class's own forward without its decorators, or None."""
    forward = vars(kind).get("forward")
    return None if forward is None else inspect.unwrap(forward)


def _names_in(body: Any) -> tuple[str, ...]:
    return body.__code__.co_names if isinstance(body, FunctionType) else ()


def _calls_transformers(body: Any) -> bool:
    return any(name in _recurrence.NAMES for name in _names_in(body))


def _fla_operators_in(body: Any) -> tuple[str, ...]:
    names = _names_in(body)
    return tuple(n for n in _fla_layers.OPERATORS if n in names and n in body.__globals__)


def _owner(kind: type) -> type | None:
    """The class, `kind` or one of its bases, whose forward calls the recurrence."""
    for base in kind.__mro__:
        if _calls_transformers(body := _body_of(base)) or _fla_operators_in(body):
            return base
    return None


def is_layer(module: nn.Module) -> bool:
    return _owner(type(module)) is not None


def is_patched(layer: nn.Module) -> bool:
    return hasattr(type(layer), "_deltarule_forward")


def is_from_fla(layer: Any) -> bool:
    """Of a patched layer."""
    return isinstance(layer._deltarule_forward, _fla_layers.Forward)


def is_overridden(layer: nn.Module) -> bool:
    """Accelerate's hooks do not count: they call the layer's own forward as `_old_forward`."""
    forward = vars(layer).get("_old_forward", layer.forward)
    return getattr(forward, "__func__", None) is not type(layer).forward


def is_recognised(layer: Any) -> bool:
    return is_patched(layer) and layer._deltarule_forward.family is not None


def obstacle(layer: Any, cache: Any) -> str:
    forward: _Forward = layer._deltarule_forward
    return _fused.obstacle(forward.family, layer, cache) if forward.family else forward.reason


def patched_class_of(layer: nn.Module) -> type:
    if is_patched(layer):
        return type(layer)
    if is_overridden(layer):
        raise ValueError(
            f"model: the forward of its {type(layer).__name__} has been replaced; patch it first"
        )
    return _patched_class(type(layer))


def original_class_of(layer: nn.Module) -> type:
    original: type | None = vars(type(layer)).get("_deltarule_original")
    if original is None:
        raise ValueError(
            f"model: a layer has become a {type(layer).__name__} since patch; undo that first"
        )
    return original


def set_class(layer: nn.Module, kind: Any) -> None:
    before = type(layer).forward
    layer.__class__ = kind
    for name in ("forward", "_old_forward"):
        if getattr(vars(layer).get(name), "__func__", None) is before:
            vars(layer)[name] = MethodType(kind.forward, layer)


def _patched_class(kind: type) -> type:
    owner = _owner(kind)
    if owner is None:
        raise ValueError(f"model: {kind.__name__} does not call a recurrence that deltarule knows")
    for override in kind.__mro__[: kind.__mro__.index(owner)]:
        if "forward" in vars(override) and "super" not in _names_in(_body_of(override)):
            raise ValueError(f"model: {override.__name__}.forward does not call super().forward")
    body = _body_of(owner)
    names = _HELPERS if _calls_transformers(body) else _fla_operators_in(body)
    helpers = tuple((name, body.__globals__[name]) for name in names if name in body.__globals__)
    return _derive(kind, owner, vars(owner)["forward"], helpers)


@functools.cache
def _derive(
    kind: type, owner: type, decorated: Function, helpers: tuple[tuple[str, Function], ...]
) -> type:
    """Cached by everything that it reads, so that layers share a class and its compiled graphs."""
    body = inspect.unwrap(decorated)
    run = (_Forward if _calls_transformers(body) else _fla_layers.Forward)(body, dict(helpers))

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return run(self, args, kwargs)

    def reduce(self: nn.Module, protocol: int) -> Any:
        state = self.__getstate__() if hasattr(self, "__getstate__") else vars(self)
        return _new_layer, (original_class_of(self),), state

    members = {"forward": _code.decorated_like(decorated, forward), "_deltarule_forward": run}
    identity = {"__module__": __name__, "__reduce_ex__": reduce, "_deltarule_original": kind}
    if kind is owner:
        return type(kind.__name__, (kind,), members | identity)
    # Between a subclass and the owner, where `super().forward` finds it.
    return type(kind.__name__, (kind, type(owner.__name__, (owner,), members)), identity)


def _new_layer(kind: type) -> object:
    """Pickles name this. The layer is recognised anew, under the transformers that loads it."""
    return object.__new__(_patched_class(kind))
