"""Works out an operator's results as fake tensors, which have a shape, a type and a storage, and no data."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._pytree import tree_map_only

CPU = torch.device("cpu")
_META = torch.device("meta")


def tensors_in(items: Iterable[Any]) -> Iterator[Any]:
    """Yields the tensors among an operator's arguments or results, which nest only in lists."""
    for item in items:
        if isinstance(item, torch.Tensor):
            yield item
        elif isinstance(item, list | tuple):
            yield from tensors_in(item)


class _Result(NamedTuple):
    shape: Any
    strides: tuple[int, ...]
    offset: int
    dtype: Any
    is_view: bool  # It shares the first argument's storage.


class Fakes:
    """torch's fake mode, behind a cache of its answers.

    Layers repeat, so nearly every call has been seen. torch's own cache allows for symbolic shapes, and doubles the
    time of a dry run.
    """

    def __init__(self) -> None:
        # A fallback would run the real kernel, on zeros of the full size.
        self.mode = FakeTensorMode(allow_fallback_kernels=False)
        self._results: dict[Hashable, _Result] = {}
        self._attributes = vars(FakeTensor(self.mode, torch.empty(0, device=_META), CPU))

    def run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        key = operator, _key(args), _key(kwargs.items())
        if known := self._results.get(key):
            return self._made_like(known, args)
        # Given only real tensors, the mode would really compute some operators, however large the result.
        fake_args, fake_kwargs = tree_map_only(_is_real, self._stand_in, (args, kwargs))
        with self.mode:
            result = operator(*fake_args, **fake_kwargs)
        if isinstance(result, FakeTensor) and not operator._schema.is_mutable and _is_plain(result):
            storage = result.untyped_storage()
            is_view = any(storage is tensor.untyped_storage() for tensor in tensors_in(fake_args[:1]))
            if is_view and _is_real(args[0]):
                return result
            if is_view or not (result.storage_offset() or operator._schema.returns[0].alias_info):
                self._results[key] = _Result(
                    result.shape, result.stride(), result.storage_offset(), result.dtype, is_view
                )
        return result

    def _stand_in(self, tensor: Any) -> Any:
        return self._made_like(_Result(tensor.shape, tensor.stride(), 0, tensor.dtype, is_view=False), ())

    def _made_like(self, known: _Result, args: Any) -> Any:
        if not known.is_view:
            meta = torch.empty_strided(known.shape, known.strides, dtype=known.dtype, device=_META)
        else:
            meta = torch.empty(0, dtype=known.dtype, device=_META)
            meta.set_(args[0].untyped_storage(), known.offset, known.shape, known.strides)
        # This is what FakeTensor's constructor comes to. Its checks would take a fifth of a dry run's time.
        fake = torch.Tensor._make_subclass(FakeTensor, meta, False, dispatch_device=True, device_for_backend_keys=CPU)
        torch._C._set_throw_on_mutable_data_ptr(fake)
        vars(fake).update(self._attributes)
        return fake


def _is_real(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not isinstance(value, FakeTensor)


def _is_plain(tensor: Any) -> bool:
    """Tells whether its shape, strides and type say all there is to it."""
    return bool(
        tensor.layout == torch.strided and tensor.constant is None and not (tensor.is_conj() or tensor.is_neg())
    )


def _key(items: Iterable[Any]) -> tuple[Hashable, ...]:
    """Describes arguments by all that can bear on a result's shape and type. So 1, 1.0 and True differ."""
    key: list[Any] = []
    for item in items:
        if isinstance(item, torch.Tensor):
            key.append((type(item), item.shape, item.stride(), item.storage_offset(), item.dtype))
        elif isinstance(item, list | tuple):
            key.append(_key(item))
        else:
            key.append((type(item), item))
    return tuple(key)
