"""What a tensor or a node of autograd's graph holds. Everything is read through torch's base classes."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint

from tracekit.record.holders.heap import EARLIER_NODES, Reader
from tracekit.record.holders.links import VIEW_BASE, Link, Reference, Via, class_name, instance_dict

_BASE = torch.Tensor.__mro__[1]
_IN_GRAPH = Link(Via.GRAPH, ".grad_fn")
# Reading `_saved_x` would unpack it, which runs a checkpointed function again or copies a tensor back to the GPU.
_PACKED = "_raw_saved_"
_PARTS_OF_SPARSE = {
    torch.sparse_coo: ("_indices", "_values"),
    **dict.fromkeys((torch.sparse_csr, torch.sparse_bsr), ("crow_indices", "col_indices", "values")),
    **dict.fromkeys((torch.sparse_csc, torch.sparse_bsc), ("ccol_indices", "row_indices", "values")),
}
# Freeing a chain of this many nodes by recursion takes up to 2 MB of the stack.
_NODES_FREED_BY_RECURSION = 5000
_CHECKPOINT_FRAME = torch.utils.checkpoint._CheckpointFrame


class Block(NamedTuple):
    """The memory of one storage, which all its views share."""

    device: str
    address: int
    size: int


class TensorInfo(NamedTuple):
    shape: tuple[int, ...] | None
    dtype: str | None
    used: int  # The bytes that its elements take. A view uses fewer than its block has.


@contextmanager
def without_overrides() -> Iterator[None]:
    """Keeps subclasses' and modes' code from running when a tensor is looked at."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def read(tensor: object, name: str) -> Any:
    """Returns a tensor's attribute as torch's base class has it, whatever a subclass overrides."""
    return vars(_BASE)[name].__get__(tensor)


def is_tensor(thing: object) -> bool:
    return issubclass(type(thing), _BASE)


def is_weight(thing: object) -> bool:
    return issubclass(type(thing), torch.nn.Parameter) or (
        is_tensor(thing) and "_is_param" in dict.keys(instance_dict(thing))
    )


def has_storage(kind: type) -> bool:
    return issubclass(kind, _BASE | torch.UntypedStorage)


def is_node(kind: type) -> bool:
    """Tells whether this is a class of autograd nodes. Those in C++ share no base, so a method marks them."""
    if issubclass(kind, torch._C._FunctionBase):
        return True
    return type(kind) is type and "_register_hook_dict" in vars(kind) and "next_functions" in vars(kind)


def block_of(thing: object) -> Block | None:
    """Returns the memory of a tensor or a storage. A wrapper such as a DTensor has none, and leads to what has."""
    try:
        storage = _BASE.untyped_storage(thing) if is_tensor(thing) else thing
        device, size = torch._C.StorageBase.device.__get__(storage), torch._C.StorageBase.nbytes(storage)
        if not size or device.type == "meta":
            return None
        # Asking a lazy clone's storage for its address would make the copy that it has put off.
        is_lazy = is_tensor(thing) and torch._C._is_cow_tensor(thing)
        address = torch._C._data_address(thing) if is_lazy else torch._C.StorageBase.data_ptr(storage)
        return Block(str(device), address, size) if address else None
    except RuntimeError:
        return None


def describe(thing: object) -> TensorInfo:
    if not is_tensor(thing) or read(thing, "is_nested") or _has_own_sizes(thing):
        return TensorInfo(None, None, 0)
    shape = read(thing, "shape")
    if not all(type(size) is int for size in shape):  # The compiler's stand-ins have symbols for sizes.
        return TensorInfo(None, None, 0)
    dtype = str(read(thing, "dtype")).removeprefix("torch.")
    return TensorInfo(tuple(shape), dtype, shape.numel() * _BASE.element_size(thing))


def _has_own_sizes(tensor: object) -> bool:
    """Tells whether a tensor has `__torch_dispatch__`, so that asking for its sizes may run Python code."""
    return bool(torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python))


def sequence_number(node: Any) -> int:
    """Returns an autograd node's number, which is higher for a newer one. Anything else has 0."""
    with suppress(RuntimeError):  # Its half in C++ may be gone.
        return int(vars(_base_of(node))["_sequence_nr"](node)) if is_node(type(node)) else 0
    return 0


def accumulated_leaf(node: Any) -> object | None:
    """Returns the leaf that a node accumulates the gradient of, if it is such a node."""
    return node.variable if class_name(node) == "AccumulateGrad" and is_node(type(node)) else None


def saved_by(node: object) -> Iterator[tuple[str, Any]]:
    """Yields what a node saved for backward, as it was packed, and the hooks that would unpack it."""
    for name, descriptor in _saved_attributes(_base_of(node)):
        try:
            found = descriptor.__get__(node)
            for saved in found if type(found) is tuple else (found,):
                # Older releases of torch give neither, and their saved tensors stay without a name.
                yield name, getattr(saved, "data", None)
                yield name, getattr(saved, "unpack_hook", None)
        except RuntimeError:  # Backward has freed it.
            continue


def _base_of(node: object) -> type:
    return torch._C._FunctionBase if issubclass(type(node), torch._C._FunctionBase) else type(node)


@cache
def _saved_attributes(kind: type) -> list[tuple[str, Any]]:
    return [(name.removeprefix(_PACKED), found) for name, found in vars(kind).items() if name.startswith(_PACKED)]


class NativeReferences:
    """The references that torch keeps in C++. Each object is asked once, since asking makes new Python objects."""

    def __init__(self, follows_graphs: bool) -> None:
        self._follows_graphs = follows_graphs
        self._nodes = 0
        self._links: dict[int, list[Reference]] = {}

    def reader_for(self, kind: type) -> Reader | None:
        return self._referents if has_storage(kind) or is_node(kind) or kind is _CHECKPOINT_FRAME else None

    def links(self, thing: object) -> list[Reference]:
        return self._links.get(id(thing), [])

    def visited(self) -> list[int]:
        """Returns the ids of all the tensors, storages, nodes and checkpoints that were met."""
        return list(self._links)

    def _referents(self, thing: object) -> list[object]:
        links: list[Reference] = []
        with suppress(RuntimeError):  # One odd tensor must not cost the names of all the others.
            if is_tensor(thing):
                links += self._of_tensor(thing)
            elif is_node(type(thing)):
                links += self._of_node(thing)
            elif type(thing) is _CHECKPOINT_FRAME:
                links += self._of_checkpoint(thing)
        self._links[id(thing)] = links = [(link, child) for link, child in links if child is not None]
        # While C++ holds a tensor, some releases of torch hide its attributes from the collector.
        seen = [*gc.get_referents(thing), *dict.values(instance_dict(thing)), *(child for _, child in links)]
        return list({id(child): child for child in seen}.values())

    def _of_tensor(self, tensor: object) -> Iterator[Reference]:
        if read(tensor, "is_leaf") or read(tensor, "retains_grad"):
            yield Link(Via.GRADIENT, ".grad"), read(tensor, "grad")
        yield VIEW_BASE, read(tensor, "_base")
        if not _has_own_sizes(tensor):
            for part in _PARTS_OF_SPARSE.get(read(tensor, "layout"), ()):
                # A part is a view. Unless it is detached too, it leads to a new sparse tensor, and so on without end.
                yield Link(Via.HIDDEN, ""), _BASE.detach(getattr(_BASE, part)(_BASE.detach(tensor)))
        if self._follows_graphs:
            yield _IN_GRAPH, read(tensor, "grad_fn")

    def _of_node(self, node: object) -> Iterator[Reference]:
        if self._follows_graphs:
            earlier = vars(_base_of(node))["next_functions"].__get__(node)
            self._nodes += 1
            if self._nodes > _NODES_FREED_BY_RECURSION:
                # Newer releases of torch free nodes by recursion once Python has seen them, so that a chain of 40,000
                # would crash the job later. Python frees dictionaries without deep recursion, so one gets the last
                # reference. It holds nothing that the node does not hold already.
                vars(_base_of(node))["metadata"].__get__(node)[EARLIER_NODES] = earlier
            yield from ((_IN_GRAPH, other) for other, _ in earlier)
            # What is yielded last is entered first, so even a walk that is cut short has each node's saved tensors.
            yield from ((_IN_GRAPH, saved) for _, saved in saved_by(node))
            yield _IN_GRAPH, accumulated_leaf(node)

    def _of_checkpoint(self, frame: object) -> Iterator[Reference]:
        """Yields a checkpoint's inputs, which newer releases of torch keep where the collector cannot see."""
        for saved in instance_dict(frame).get("saved_args", ()) if self._follows_graphs else ():
            if type(saved) is torch._C._autograd.SavedTensor:
                yield _IN_GRAPH, saved.data
