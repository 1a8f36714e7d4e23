"""Notes each storage of a dry run as it is made and freed, with the code and the module that made it."""

from __future__ import annotations

import re
import sys
import weakref
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from tracekit.evidence.plan import PlannedBlock
from tracekit.evidence.stacks import Stacks, python_frame
from tracekit.vocabulary import phases, simulated
from tracekit.vocabulary.frames import NO_STACK, Frame, Kind
from tracekit.vocabulary.labels import Label

# These frames belong to the simulation, and a real job's stacks have none of them.
_MACHINERY = re.compile(
    r"tracekit/dry_run/|torch/(_ops|_compile|library|utils/_pytree)\.py|torch/(_dynamo|_subclasses)/"
)
# On a GPU, backward runs on a thread of its own, whose stacks begin below this function.
_AUTOGRAD_ENGINE = "_engine_run_backward"
# A copy of a weight has at most this many elements for each of the weight's, as when 4 bits are unpacked.
_MOST_UNPACKING = 2
_IN_PLACE_IN_BACKWARD = tuple(getattr(torch.ops.aten, name) for name in ("add", "index_put", "scatter", "scatter_add"))


class Place(NamedTuple):
    """Where in the model a call is."""

    module: str | None = None
    layer: int | None = None


class Ledger:
    """The blocks of a dry run. `now` counts the events so far, and a block's start serves as its address."""

    def __init__(self) -> None:
        self.blocks: list[PlannedBlock] = []
        self.stacks = Stacks()
        self.now = 0
        self.phase = phases.SETUP
        self._live: dict[int, tuple[PlannedBlock, weakref.ref[Any]]] = {}
        self._label: Label | None = None
        self._outermost: FrameType | None = None
        self._stack_numbers: dict[tuple[object, ...], int] = {}
        self._phase_stacks = {
            phase: self.stacks.add([self.stacks.add_frame(frame)]) for phase, frame in simulated.PHASE_FRAMES.items()
        }
        self._places = [Place()]
        self._node, self._node_began = -1, 0  # This is backward's present node, and the instant of its first block.
        # The newest block is really that of the first of these storages, if that is freed before another is opened.
        self._written_over: tuple[int, int] | None = None
        # autograd numbers its nodes as forward makes them. From each of these numbers on, they are of that place.
        self._first_nodes, self._places_of_nodes = [0], [Place()]

    @contextmanager
    def during(self, phase: str, label: Label | None = None) -> Iterator[None]:
        """Puts what follows in a phase, and gives its blocks `label`. Their stacks end below the caller."""
        self.phase, self._label = phase, label
        self._outermost = sys._getframe(2)  # The one between is contextlib's.
        try:
            yield
        finally:
            self.phase, self._label, self._outermost = phases.BETWEEN, None, None

    def close(self) -> None:
        """Stops noting frees, so that whatever is alive stays."""
        self._live.clear()

    def follow(self, model: Any, layers: Sequence[Any]) -> None:
        """Hooks every module, so that each block knows the one that made it."""
        numbers = {id(module): number for number, layer in enumerate(layers) for module in layer.modules()}
        for name, module in model.named_modules():
            module.register_forward_pre_hook(partial(self._enter, Place(name or None, numbers.get(id(module)))))
            module.register_forward_hook(self._leave, always_call=True)

    def _enter(self, place: Place, *_: object) -> None:
        self._places.append(place)
        self._note_place_of_nodes()

    def _leave(self, *_: object) -> None:
        if len(self._places) > 1:  # An earlier hook of the model's own may have raised.
            self._places.pop()
        self._note_place_of_nodes()

    def _note_place_of_nodes(self) -> None:
        self._first_nodes.append(torch.autograd._get_sequence_nr())
        self._places_of_nodes.append(self._places[-1])

    def block_of(self, tensor: Any) -> PlannedBlock | None:
        found = self._live.get(tensor.untyped_storage()._cdata)
        return found[0] if found else None

    def note_result(self, operator: Any, operands: Sequence[Any], tensor: Any) -> None:
        """Opens a block for an operator's result, unless it is a view of one that is open."""
        storage = tensor.untyped_storage()
        key, size = storage._cdata, storage.nbytes()
        if key in self._live or not size:
            return
        label = simulated.WEIGHT_SCRATCH if self._is_of_weights(operands, tensor) else self._label
        block = self.open(operator, size, label)
        block.shape, block.dtype = tuple(tensor.shape), str(tensor.dtype).removeprefix("torch.")
        self._live[key] = block, weakref.ref(storage, partial(self._freed, key))
        if self._may_be_in_place(operator, operands, size):
            self._written_over = operands[0].untyped_storage()._cdata, key

    def note_outside(self, operator: Any, tensor: Any) -> None:
        """Opens a block for a tensor that is older than the run, and that a real job would keep on the GPU."""
        self.note_result(operator, (), tensor)
        self.blocks[-1].rule = (simulated.WEIGHT if isinstance(tensor, torch.nn.Parameter) else simulated.INPUT).rule

    def _may_be_in_place(self, operator: Any, operands: Sequence[Any], size: int) -> bool:
        """Tells whether autograd would write this result over its first operand, if it then lets go of that.

        It does so when it sums a tensor's gradients, and when it scatters into zeros, but never under a mode.
        """
        if self.phase != phases.BACKWARD or operator.overloadpacket not in _IN_PLACE_IN_BACKWARD:
            return False
        first = self.block_of(operands[0])
        if first is None or first.size != size or operands[0]._is_view() or len(self._places) > 1:
            return False
        # A sum of what one node has made is that node's own formula, and is no sum of gradients.
        return operator.overloadpacket is not torch.ops.aten.add or first.start < self._node_began

    def _is_of_weights(self, operands: Sequence[Any], tensor: Any) -> bool:
        """Tells whether a pass has made this from weights alone, so that its size does not follow the batch."""
        if self.phase not in (phases.FORWARD, phases.BACKWARD) or not operands:
            return False
        for operand in operands:
            block = self.block_of(operand)
            if block is None or block.rule not in (simulated.WEIGHT.rule, simulated.WEIGHT_SCRATCH.rule):
                return False
        stored = max(operand.untyped_storage().nbytes() // operand.element_size() for operand in operands)
        return bool(tensor.numel() <= _MOST_UNPACKING * stored)

    def open(self, operator: Any, size: int, label: Label | None) -> PlannedBlock:
        node, place = torch._C._current_autograd_node(), self._places[-1]
        is_recomputed, self._written_over = len(self._places) > 1, None
        if node is not None and node._sequence_nr() != self._node:
            self._node, self._node_began = node._sequence_nr(), self.now
        if node is not None and not is_recomputed:
            place = self._places_of_nodes[bisect_right(self._first_nodes, node._sequence_nr()) - 1]
        stack = self._stack(operator, node.name() if node is not None and not is_recomputed else None)
        block = PlannedBlock(self.now, None, size, stack, rule=label.rule if label else None, address=self.now)
        block.module, block.layer = place
        self.blocks.append(block)
        self.now += 1
        return block

    def free(self, block: PlannedBlock) -> None:
        block.end, block.free_stack = self.now, self._phase_stacks.get(self.phase, NO_STACK)
        self.now += 1

    def _freed(self, key: int, _: object) -> None:
        block, _ = self._live.pop(key)
        if self._written_over is None or self._written_over[0] != key or self._written_over[1] not in self._live:
            self.free(block)
            return
        result = self._written_over[1]
        self._live[result], self._written_over = (block, self._live[result][1]), None
        self.blocks.pop()

    def _calls(self) -> list[tuple[CodeType, int]]:
        """Returns the code and line of each of the job's own frames, innermost first."""
        calls = []
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self._outermost and frame.f_code.co_name != _AUTOGRAD_ENGINE:
            if _is_the_jobs(frame.f_code.co_filename):
                calls.append((frame.f_code, frame.f_lineno))
            frame = frame.f_back
        return calls

    def _stack(self, operator: Any, node: str | None) -> int:
        calls = self._calls()
        # Hashing a code object reads all of it. The modules that own them outlive the run, so their ids are safe.
        key = (operator, node, self.phase, *[(id(code), line) for code, line in calls])
        if key not in self._stack_numbers:
            frames = [Frame(Kind.OPERATOR, operator._schema.name)] if self._label is None else []
            frames += [python_frame(code.co_name, code.co_filename, line) for code, line in calls]
            frames += [Frame(Kind.OPERATOR, node)] if node else []
            frames += [simulated.PHASE_FRAMES[self.phase]] if self.phase in simulated.PHASE_FRAMES else []
            self._stack_numbers[key] = self.stacks.add(map(self.stacks.add_frame, frames))
        return self._stack_numbers[key]

    def site(self) -> str:
        """Returns the line of the model that is running, for a message."""
        frames = [python_frame(code.co_name, code.co_filename, line) for code, line in self._calls()]
        outside_torch = (frame for frame in frames if "site-packages/torch/" not in frame.file)
        return next((frame.place() for frame in (*outside_torch, *frames)), "backward")


@cache
def _is_the_jobs(file: str) -> bool:
    return not _MACHINERY.search(file.replace("\\", "/"))
