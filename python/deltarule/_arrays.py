"""What differs between PyTorch and NumPy. The binding calls these off its fast path."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING or importlib.util.find_spec("torch"):
    import torch

    TORCH_TENSOR: tuple[type[torch.Tensor], ...] = (torch.Tensor,)
    # These hold their elements where DLPack says. The binding asks `unwrapped` about the others.
    PLAIN_TYPES: tuple[type, ...] = (torch.Tensor, torch.nn.Parameter, np.ndarray)
else:
    TORCH_TENSOR = ()
    PLAIN_TYPES = (np.ndarray,)

_ARRAY = (*TORCH_TENSOR, np.ndarray)


def require_array(array: object, name: str) -> None:
    if not isinstance(array, _ARRAY):
        raise TypeError(
            f"{name}: expected a torch.Tensor or a numpy.ndarray, got {type(array).__name__}"
        )


def is_array(array: object) -> bool:
    """Whether it is an array with memory of its own."""
    if isinstance(array, TORCH_TENSOR):
        return array.layout is torch.strided and not array.is_meta and not _is_wrapper(array)
    return isinstance(array, np.ndarray)


def _is_wrapper(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def unwrapped(array: Any, name: str) -> Any:
    """The tensor that holds a subclass's elements."""
    if not isinstance(array, TORCH_TENSOR) or not _is_wrapper(array):
        return array
    if type(array).__name__ == "AsyncCollectiveTensor":  # importing its module takes a second
        return unwrapped(array.trigger_wait(), name)  # type: ignore[attr-defined]
    raise TypeError(
        f"{name}: expected a plain tensor, got a {type(array).__name__}, whose elements lie "
        "elsewhere (pass the local or unwrapped tensor)"
    )


def require_storage(array: Any, name: str) -> None:
    if isinstance(array, TORCH_TENSOR) and array.numel() and not array.untyped_storage().data_ptr():
        raise ValueError(f"{name}: expected a tensor with memory, got one whose storage was freed")


class Placement(NamedTuple):
    """Where an array's elements lie, in bytes."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    def extent(self, first_axis: int = 0) -> int:
        """From the first byte to past the last, over the axes from `first_axis` on."""
        axes = zip(self.shape[first_axis:], self.strides[first_axis:], strict=True)
        return self.itemsize + sum((size - 1) * abs(stride) for size, stride in axes)

    @property
    def end(self) -> int:
        return self.address + self.extent()


def placement_of(array: Any) -> Placement:
    size = array.itemsize
    if isinstance(array, np.ndarray):
        return Placement(array.ctypes.data, array.shape, array.strides, size)
    return Placement(array.data_ptr(), array.shape, tuple([size * x for x in array.stride()]), size)


def storage_of(array: Any) -> tuple[object, int]:
    """The object that lives as long as the array's memory, and a number that stands for it."""
    if isinstance(array, np.ndarray):
        while isinstance(array.base, np.ndarray):
            array = array.base
        return array, id(array)
    storage = array.untyped_storage()
    return storage, id(storage)


def empty(like: Any, shape: Sequence[int], dtype: str) -> Any:
    """An uninitialised array of `like`'s library, on its device."""
    if isinstance(like, np.ndarray):
        return np.empty(shape, dtype)
    return torch.empty(shape, dtype=getattr(torch, dtype), device=like.device)


def empty_like(array: Any, name: str) -> Any:
    """An uninitialised, contiguous array of the same shape, type and device."""
    if not isinstance(array, TORCH_TENSOR):
        require_array(array, name)
        return np.empty(array.shape, array.dtype)
    if array.layout is not torch.strided:
        raise TypeError(f"{name}: expected a dense tensor, got one of layout {array.layout}")
    if type(array) is not torch.Tensor and not torch.compiler.is_compiling():
        return torch.empty(array.shape, dtype=array.dtype, device=array.device)
    if array.is_contiguous():  # every keyword costs PyTorch's parser a share of a decode call
        return torch.empty_like(array)
    return torch.empty_like(array, memory_format=torch.contiguous_format)


def is_float32_tensor(array: object) -> bool:
    return isinstance(array, TORCH_TENSOR) and array.dtype is torch.float32


def contiguous(array: Any) -> Any:
    return np.ascontiguousarray(array) if isinstance(array, np.ndarray) else array.contiguous()


def indices(values: Sequence[Any], name: str, like: Any) -> Any:
    """A list of integers as an array on `like`'s device."""
    try:
        array = np.array(values)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name}: expected equally long lists of integers ({error})") from None
    if array.size and array.dtype.kind not in ("biu" if name == "has_initial_state" else "iu"):
        raise TypeError(f"{name}: expected a list of integers, got one of {array.dtype}")
    array = array.astype(np.int64)
    return array if isinstance(like, np.ndarray) else torch.from_numpy(array).to(like.device)


def export(array: Any, name: str, written: bool) -> object:
    """What the binding imports in place of an array without DLPack's C exchange table."""
    require_array(array, name)
    if not isinstance(array, np.ndarray):
        return torch.to_dlpack(array.detach())  # type: ignore[attr-defined]
    if written and not array.flags.writeable:
        raise ValueError(f"{name}: expected a writable array, got a read-only one")
    return array


def current_stream(tensor: torch.Tensor) -> int:
    return int(torch.cuda.current_stream(tensor.device).cuda_stream)


def needs_gradient(*arrays: object) -> bool:
    """Whether autograd must record a call on these arrays. Anything but a tensor is ignored."""
    if TORCH_TENSOR and torch.is_grad_enabled():
        for array in arrays:
            if array is not None and getattr(array, "requires_grad", False):
                return True
    return False


def mark_written(array: object) -> None:
    """Tells autograd of a write that it cannot see, so that a stale saved tensor is an error."""
    if isinstance(array, TORCH_TENSOR):
        torch.autograd.graph.increment_version(array)
