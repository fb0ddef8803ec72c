"""The chunks' states of a SGLang prefill, computed only if they are read.

SGLang's prefill returns the state that enters every chunk, and only afterwards does the engine
decide whether it reads any: none, or one for each prompt that its prefix cache keeps. Storing them
all costs several times the prefill, and counting them waits for the device. So the prefill keeps
its inputs, and is run again for the states that are asked for.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from deltarule.compat import _engines
from deltarule.compat._checks import refuse_on_host
from deltarule.compat._chunk_states import Chunks, by_batch
from deltarule.compat._errors import Names

_NO_CHUNK = 2**40


def is_capturing(tensor: Tensor) -> bool:
    """Whether work on `tensor` is now being recorded in a CUDA graph."""
    return (
        tensor.is_cuda
        and not torch.compiler.is_compiling()
        and torch.cuda.is_current_stream_capturing()
    )


class Rerun:
    """A prefill that can be run again. `call` has k, v, g, beta and the call's keywords.

    Its `initial_state` holds each sequence's own starting state, and `read_slots` its slot in the
    pool of `pool_size` from which that was copied.
    """

    def __init__(
        self, call: dict[str, Any], names: Names, pool_size: int, chunk_count: int | None
    ) -> None:
        self._call, self._names = call, names
        self._pool_size, self._chunk_count = pool_size, chunk_count

    def all_states(self) -> Tensor:
        """[B, chunks, HV, V, K]"""
        k, chunks, count = self._call["k"], self._chunks(), self._chunk_count
        if count is None:
            count = chunks.bound() if torch.compiler.is_compiling() else chunks.count()
        return by_batch(self._run(chunks, torch.arange(count, device=k.device)), k)

    def some_states(self, wanted: Tensor) -> Tensor:
        """`all_states().flatten(0, 1)[wanted]`, without a wait for the device."""
        chunks = self._chunks()
        count = chunks.offsets[-1] if self._chunk_count is None else self._chunk_count
        outside = (wanted < -count) | (wanted >= count)
        refuse_on_host(outside, wanted, "index", "a chunk of the batch")
        wanted = wanted.long()
        wanted = wanted.where(wanted >= 0, wanted + count).masked_fill(outside, _NO_CHUNK)
        rising = wanted.sort().values
        rising[1:].masked_fill_(rising.diff() == 0, _NO_CHUNK)
        rising = rising.sort().values
        states = self._run(chunks, rising)
        return states[torch.searchsorted(rising, wanted)].to(self._call["k"].dtype)

    def _chunks(self) -> Chunks:
        return Chunks(self._call["k"], self._call["cu_seqlens"], _engines.CHUNK_SIZE)

    def _run(self, chunks: Chunks, wanted: Tensor) -> Tensor:
        options = dict(self._call)
        k, v, g, beta, slots = (options.pop(name) for name in ("k", "v", "g", "beta", "read_slots"))
        padding, faulty = slots < 0, slots >= self._pool_size
        starts = options["initial_state"].masked_fill(padding.view(-1, 1, 1, 1), 0)
        starts.masked_fill_(faulty.view(-1, 1, 1, 1), torch.nan)
        states, checkpoints = chunks.checkpoints(wanted, starts, padding)
        if checkpoints:
            sequences = torch.arange(len(slots), device=k.device)
            options["read_slots"] = sequences.masked_fill(padding | faulty, -1)
            _engines.run((k, k, v, g, beta), options | checkpoints, self._names)  # q does not count
        return states


class Deferred(Rerun):
    """A `Rerun` that is put off, and so must notice if its inputs change meanwhile."""

    def __init__(
        self, call: dict[str, Any], names: Names, pool_size: int, chunk_count: int | None
    ) -> None:
        self._versions = {}
        for name, value in call.items():
            if isinstance(value, Tensor) and not value.is_inference():
                self._versions[name] = value._version
            elif isinstance(value, Tensor) and name != "initial_state":
                call[name] = value.clone()  # an inference tensor does not count its changes
        super().__init__(call, names, pool_size, chunk_count)
        self.batch, self.device = len(call["k"]), call["k"].device
        self.result: Tensor | None = None
        self._captured = is_capturing(call["k"])

    def all_states(self) -> Tensor:
        if self.result is None:
            self.result = super().all_states()
            self._call = {}
        return self.result

    def _chunks(self) -> Chunks:
        remedy = "pass return_chunk_states=True to compute them with the prefill"
        if self._captured and not is_capturing(self._call["k"]):
            raise RuntimeError(f"the chunks' states were not read in their CUDA graph: {remedy}")
        for name, version in self._versions.items():
            if self._call[name]._version != version:
                changed = self._names.get(name, name)
                raise RuntimeError(
                    f"{changed}: changed before the chunks' states were read: {remedy}"
                )
        return super()._chunks()


class LazyStates(Tensor):
    """Stands for the states in any PyTorch function or method, which then gets the real tensor.

    SGLang's own way to read them, `h.squeeze(0)[chunks]`, computes those chunks alone.
    """

    _deferred: Deferred
    _squeezed: bool

    @classmethod
    def of(cls, deferred: Deferred, squeezed: bool = False) -> LazyStates:
        lazy = torch.empty(0).as_subclass(cls)
        lazy._deferred, lazy._squeezed = deferred, squeezed
        return lazy

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if len(args) == 2 and not kwargs and isinstance(args[0], cls):
            (lazy, argument), deferred = args, args[0]._deferred
            if deferred.result is None and deferred.batch == 1:
                if not lazy._squeezed and func is Tensor.squeeze and argument == 0:
                    return cls.of(deferred, squeezed=True)
                if lazy._squeezed and func is Tensor.__getitem__ and lazy._is_chunks(argument):
                    return deferred.some_states(argument)
        args, kwargs = tree_map_only(cls, cls._computed, (args, kwargs or {}))
        return func(*args, **kwargs or {})

    def _is_chunks(self, index: object) -> bool:
        return (
            isinstance(index, Tensor)
            and index.ndim == 1
            and index.dtype in (torch.int32, torch.int64)
            and index.device == self._deferred.device
        )

    def _computed(self) -> Tensor:
        states = self._deferred.all_states()
        return states[0] if self._squeezed else states
