"""Gathers a device's blocks under their holders, and works out what letting go of each would free."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple

from tracekit.privacy import masked
from tracekit.record.holders import tensors
from tracekit.record.holders.heap import Heap
from tracekit.record.holders.links import ANY_ITEM, VIEW_BASE, Via
from tracekit.record.holders.models import Models
from tracekit.record.holders.paths import Path, PathFinder
from tracekit.record.holders.roots import Root
from tracekit.record.holders.tensors import Block
from tracekit.vocabulary import holder_kinds

# A block of this share of the memory or more is stored with a path of its own.
_OWN_PATH_SHARE = 0.1
# What letting go would free takes a search for each holder, so it is worked out for holders of this share or more.
_SEARCHED_SHARE = 0.05
_MODULE_ITERATORS = {Via.PARAMETER: ".parameters()", Via.BUFFER: ".buffers()"}
_NAME = re.compile(r"(?:^|[.(])([A-Za-z_]\w*)")


class _Identity(NamedTuple):
    """What the blocks of one holder have in common."""

    function: str | None  # The function whose variable the path begins at.
    before: str  # The path up to a model, or else the whole path.
    after: str  # For a model's tensors, the path from their modules on.
    holds: str
    role: str | None


@dataclass
class Holder:
    """The blocks whose paths differ only in their indices, or in which of a model's modules they pass through."""

    identity: _Identity
    paths: dict[Block, Path] = field(default_factory=dict)
    other_path: Path | None = None  # Another path, which keeps most of the blocks that are `shared`.
    shared: set[Block] = field(default_factory=set)

    @property
    def size(self) -> int:
        return sum(block.size for block in self.paths)

    @property
    def largest(self) -> Path:
        """The path of the largest block, which stands for the holder."""
        return self.paths[max(self.paths, key=lambda block: block.size)]

    @property
    def path(self) -> str:
        if not self.identity.after:
            return self.identity.before
        # The innermost module that has all of them names them, such as a teacher inside a training module.
        start, _ = _submodule_span(self.largest)
        runs = [[link.text for link in path.links[slice(*_submodule_span(path))]] for path in self.paths.values()]
        common = [texts[0] for texts in takewhile(lambda texts: len(set(texts)) == 1, zip(*runs, strict=False))]
        return self.largest.general(start) + "".join(common) + self.identity.after

    @property
    def variable(self) -> str:
        """The variable, attribute or container that would have to let go."""
        path = self.largest
        if self.identity.after and path.inside_from == _submodule_span(path)[1]:
            return self.path.removesuffix(self.identity.after)
        return path.general(path.inside_from)

    @property
    def names(self) -> list[str]:
        """The names in `variable`, such as those of a meter and its sum."""
        return _NAME.findall(re.sub(r"\[.*?\]", "", self.variable))


def _submodule_span(path: Path) -> tuple[int, int]:
    """Returns where a path enters a model's modules, and where it reaches a weight or a buffer. Both are 0 if never."""
    stop = next((index for index, link in enumerate(path.links) if link.via in _MODULE_ITERATORS), 0)
    start = stop
    while start and path.links[start - 1].via is Via.SUBMODULE:
        start -= 1
    return start, stop


def _identify(path: Path, weight: object, models: Models, optimizers: Sequence[str]) -> _Identity:
    vias = [link.via for link in path.links]
    via_module = next((via for via in vias if via in _MODULE_ITERATORS), None)
    holds = (
        holder_kinds.GRAPH
        if Via.GRAPH in vias
        else holder_kinds.GRADIENTS
        if Via.GRADIENT in vias
        else holder_kinds.TENSORS
    )
    if via_module is None:
        is_state = holds == holder_kinds.TENSORS and path.exact().startswith(tuple(optimizers))
        return _Identity(
            path.root.function, path.general(), "", holder_kinds.OPTIMIZER_STATE if is_state else holds, None
        )
    start, stop = _submodule_span(path)
    after = _MODULE_ITERATORS[via_module] + ANY_ITEM + path.general().removeprefix(path.general(stop + 1))
    if holds == holder_kinds.TENSORS:
        holds = holder_kinds.WEIGHTS if via_module is Via.PARAMETER else holder_kinds.BUFFERS
    role = models.role_of(weight) if tensors.is_weight(weight) else None
    return _Identity(path.root.function, path.general(start), after, holds, role)


class HolderTable:
    """All the holders of a device's blocks, largest first."""

    def __init__(self, heap: Heap, paths: Mapping[int, Path], blocks: Mapping[int, Block], models: Models) -> None:
        """`blocks` has the block of each tensor on the device, by its id."""
        self._heap, self._paths, self._models = heap, paths, models
        self.tensors: defaultdict[Block, list[int]] = defaultdict(list)  # The one with the best path comes first.
        for key in (key for key in paths if key in blocks):
            self.tensors[blocks[key]].append(key)
        states = [f"{paths[id(one)].exact()}.state" for one in models.optimizers if id(one) in paths]
        found: dict[_Identity, Holder] = {}
        for block, (key, *_) in self.tensors.items():
            identity = _identify(paths[key], self._weight_behind(key), models, states)
            found.setdefault(identity, Holder(identity)).paths[block] = paths[key]
        self.all = sorted(found.values(), key=lambda holder: -holder.size)
        self.total = sum(block.size for block in self.tensors)

    def _weight_behind(self, key: int) -> object:
        """Returns the weight that a tensor is, or is the gradient or the shard of."""
        near = (self._heap.objects[other] for other in (key, *self._heap.referrers[key]))
        return next(filter(tensors.is_weight, near), None)

    def large(self) -> list[list[Holder]]:
        """Returns the holders of each variable that keeps a large share of the memory."""
        by_variable: defaultdict[tuple[str | None, str], list[Holder]] = defaultdict(list)
        for holder in self.all:
            by_variable[holder.identity.function, holder.variable].append(holder)
        return [own for own in by_variable.values() if sum(one.size for one in own) >= _SEARCHED_SHARE * self.total]

    def find_other_paths(self, finder: PathFinder, roots: Sequence[Root]) -> None:
        """Drops each variable's references in turn, and notes the blocks that something else still keeps."""
        living = [root for root in roots if root.is_lasting]
        for holders in self.large():
            # A function's argument repeats its caller's variable, and ends with the call.
            own = holders[0].largest.root
            rivals = [root for root in living if root.key != own.key or root.function in (None, own.function)]
            others = finder.best_paths(rivals, {path.edge for holder in holders for path in holder.paths.values()})
            for holder in holders:
                sizes: Counter[str] = Counter()
                examples = {}
                for block in holder.paths:
                    if other := next((others[key] for key in self.tensors[block] if key in others), None):
                        holder.shared.add(block)
                        sizes[other.general()] += block.size
                        examples[other.general()] = other
                holder.other_path = examples[sizes.most_common(1)[0][0]] if sizes else None

    def block_rows(self, unused: set[Block], for_training: set[int]) -> list[dict[str, Any]]:
        """Returns the sidecar's `blocks`. The `unused` are reached only from variables that are never read again."""
        rows = []
        for number, holder in enumerate(self.all):
            for block, path in holder.paths.items():
                keys = self.tensors[block]
                shape, dtype, _ = tensors.describe(self._heap.objects[keys[0]])
                row = {"address": block.address, "bytes": block.size, "holder": number, "shape": shape, "dtype": dtype}
                named_directly = [key for key in keys if VIEW_BASE not in self._paths[key].links[-1:]]
                used = sum(tensors.describe(self._heap.objects[key]).used for key in named_directly)
                is_large = block.size >= _OWN_PATH_SHARE * self.total
                optional = {
                    "used_bytes": used if shape is not None and used < block.size else None,
                    "path": masked(path.exact()) if is_large else None,
                    "layer": self._models.layer_of(self._heap.objects[keys[0]]) if is_large else None,
                    "is_shared": block in holder.shared,
                    "is_unused": block in unused,
                    "trains_nothing": holder.identity.holds == holder_kinds.GRAPH and for_training.isdisjoint(keys),
                }
                rows.append(row | {name: value for name, value in optional.items() if value})
        return rows
