"""One walk of the process: the holder of each block on a device and, at a failure, what the job was doing."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch

from tracekit.collector import collector_paused
from tracekit.privacy import masked
from tracekit.record import machine
from tracekit.record.guard import ignoring_own_warnings
from tracekit.record.holders import frames, models, statement, tensors
from tracekit.record.holders.frames import Call
from tracekit.record.holders.grouping import Holder, HolderTable
from tracekit.record.holders.heap import Heap, Limits, tracked_objects
from tracekit.record.holders.links import CACHED_FUNCTION, Via
from tracekit.record.holders.paths import PathFinder
from tracekit.record.holders.roots import Reach, Root, global_roots, named_roots, namespaces, unnamed_roots
from tracekit.record.holders.source import Line, Sources
from tracekit.record.holders.tensors import Block
from tracekit.vocabulary import holder_kinds

# The search for paths may take this long, whatever the search for objects has used up.
_SECONDS_FOR_PATHS = 10
_MOST_SEARCHED_FILES = 200
_BACKWARD_CALLS = ("_engine_run_backward", "backward", "grad")
# A library's metric keeps what is passed to `metric.update(...)`, or to `metric(...)` for the empty name.
_METRIC_UPDATE_METHODS = ("update", "")


@dataclass(frozen=True)
class Failure:
    """The thread's state as an allocation fails. It is noted at once, since it is gone when the stack unwinds."""

    time_ns: int
    modes: dict[str, Any]  # Whether gradients are enabled, and autocast's dtype.
    node: dict[str, Any] | None  # The node that backward was running.

    @staticmethod
    def now() -> Failure:
        node = torch._C._current_autograd_node()
        with tensors.without_overrides():
            return Failure(time.time_ns(), models.modes(), None if node is None else statement.node_statement(node))


def last_memory_error() -> BaseException | None:
    """Returns the out-of-memory error that is ending the job, or that ended a notebook's last cell."""
    error, seen = sys.exc_info()[1] or getattr(sys, "last_value", None), set()
    while error is not None and id(error) not in seen:
        if issubclass(type(error), torch.cuda.OutOfMemoryError):
            return error
        seen.add(id(error))
        error = vars(BaseException)["__context__"].__get__(error)
    return None


def walk(
    device: str,
    failure: Failure | None = None,
    error: BaseException | None = None,
    follows_graphs: bool = True,
    limits: Limits = Limits(),  # noqa: B008 - It is frozen.
) -> dict[str, Any]:
    """Returns a walk as the sidecar stores it. Only numbers and text outlive the call.

    `error` is the failure's own if it has unwound the stack already. The calls in its traceback then stand for the
    calls in progress. Without `follows_graphs`, no graph is read, which is for when backward may be running.
    """
    began = time.time_ns()
    # A collection would run the job's finalizers, and free garbage that the job would still have had.
    with collector_paused(), ignoring_own_warnings(), tensors.without_overrides():
        threads = list(frames.running_calls().values())
        calls = frames.unwound_calls(error) if error is not None else _with_caller_of_backward(threads)
        threads = [calls, *threads] if error is not None else threads
        tracked = tracked_objects()  # It is taken before the walk has objects of its own.
        found = _Walk(device, threads, tracked, follows_graphs, limits).result(calls, failure)
    ended = time.time_ns()
    # The job's thread allocates nothing in between, so the middle is safe from any difference between clocks.
    return {"device": device, "time_ns": (began + ended) // 2, "seconds": round((ended - began) / 1e9, 3), **found}


def walk_now(device: str | int | None) -> tuple[dict[str, Any], int]:
    """Returns a walk of the process as it is, and the bytes that the allocator was asked for on that device."""
    if device is None:
        device = "cpu" if (busiest := machine.busiest_gpu()) is None else busiest
    chosen = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if chosen.type != "cuda" or not torch.cuda.is_initialized():
        return walk(str(chosen)), 0
    index = torch.cuda.current_device() if chosen.index is None else chosen.index
    return walk(f"cuda:{index}"), torch.cuda.memory_stats(index).get("requested_bytes.all.current", 0)


def _with_caller_of_backward(threads: list[list[Call]]) -> list[Call]:
    """Returns this thread's calls. On autograd's own thread, those of the thread that waits for backward come first."""
    own, *others = threads
    if torch._C._current_autograd_node() is None or any(call.function in _BACKWARD_CALLS[:1] for call in own):
        return own
    return next((calls for calls in others if calls and calls[-1].function in _BACKWARD_CALLS), []) + own


class _Walk:
    """Searches the heap when it is made. `result` then describes what was found."""

    def __init__(
        self, device: str, threads: list[list[Call]], tracked: list[object], follows_graphs: bool, limits: Limits
    ) -> None:
        """`tracked` is all that the collector knows. It is emptied here, since it would count as a reference."""
        self._sources, native = Sources(), tensors.NativeReferences(follows_graphs)
        self._calls = [call for calls in threads for call in calls]
        modules = namespaces(threads)
        skipped = [*modules, *list(sys.modules.values()), *self._calls]
        skipped += [part for call in self._calls for part in (call.frame, call.variables)]
        self._heap = heap = Heap(native.reader_for, skipped, limits)
        variables = list(named_roots(threads, models.is_model_call, sys.exc_info()[1]))
        heap.explore(value for _, value in variables)
        # The script's globals come before the libraries', which are many and seldom hold anything.
        for group in ([call.frame.f_globals for call in self._calls], modules):
            heap.explore([value for namespace in group for value in list(dict.values(namespace))])
        named = set(heap.objects)
        if not heap.stopped_by:
            heap.explore(tracked)
        tracked.clear()
        heap.set_deadline(_SECONDS_FOR_PATHS)

        blocks = _blocks_on(device, heap, native.visited(), named)
        leading = heap.leading_to(blocks)
        keys = set(leading)
        top_level = {id(call.frame.f_globals): call for call in self._calls if call.is_top_level}
        self._roots = [root for namespace in modules for root in global_roots(namespace, top_level, keys)]
        self._roots += [root for root, _ in variables if root.key in keys]
        if not heap.stopped_by:
            self._roots += unnamed_roots(heap, [key for key in leading if key not in named])
        self._finder = PathFinder(heap, keys, native.links, tensors.sequence_number)
        self._paths = self._finder.best_paths(self._roots)
        of_interest = heap.instances_of(torch.nn.Module, torch.optim.Optimizer, FunctionType)
        self._models = models.Models([thing for thing in of_interest if type(thing) is not FunctionType])
        self._holders = HolderTable(heap, self._paths, blocks, self._models)
        functions: list[Any] = [thing for thing in of_interest if type(thing) is FunctionType]
        self._functions = [one for one in functions if frames.is_users_file(one.__code__.co_filename)]
        self._nodes = {key for key in native.visited() if tensors.is_node(type(heap.objects[key]))}

    def result(self, calls: Sequence[Call], failure: Failure | None) -> dict[str, Any]:
        self._holders.find_other_paths(self._finder, self._roots)
        dead = self._dead_variables() if failure else []
        large = [holder for holders in self._holders.large() for holder in holders]
        unused = self._blocks_only_of(dead)
        found = {
            "objects": len(self._heap.objects),
            "holders": [
                self._holder(holder)
                | (self._details(holder, dead, unused) if any(holder is one for one in large) else {})
                for holder in self._holders.all
            ],
            "blocks": self._holders.block_rows(unused, self._saved_for_training()),
            **self._models.describe(self._paths, calls),
            "stopped_by": self._heap.stopped_by,
        }
        if failure:
            found["failure"] = {
                "time_ns": failure.time_ns,
                **failure.modes,
                "node": failure.node,
                "backward_follows": statement.backward_follows(calls, self._sources),
                "statements": statement.failing_statements(calls, self._sources),
            }
        return found

    def _holder(self, holder: Holder) -> dict[str, Any]:
        root = holder.largest.root
        return {
            "path": masked(holder.path),
            "variable": masked(holder.variable),
            "function": root.function,
            "holds": holder.identity.holds,
            "role": holder.identity.role,
            "reach": root.reach.name.lower(),
            "is_users": root.is_users,
            "is_in_model": root.is_in_model,
            "is_in_traceback": holder.largest.has(Via.TRACEBACK),
        }

    def _details(self, holder: Holder, dead: Sequence[Root], unused: set[Block]) -> dict[str, Any]:
        """Returns the fields that take a search of their own, and so are stored for large holders only."""
        own = [key for block in holder.paths if block in unused for key in self._holders.tensors[block]]
        above = set(self._heap.leading_to(own))
        is_graph = holder.identity.holds == holder_kinds.GRAPH and holder.largest.root.is_users and holder.names
        backward = self._sources.backward_of(self._files_for(holder), holder.names[-1]) if is_graph else None
        return {
            "also": masked(holder.other_path.general(holder.other_path.inside_from)) if holder.other_path else None,
            "unused_variables": sorted({root.name for root in dead if root.key in above}),
            "cycle": self._cycle_through(holder.largest.root),
            "is_cache": type(self._heap.objects.get(holder.largest.edge[0])) is CACHED_FUNCTION,
            "added_at": [line._asdict() for line in self._lines_that_add(holder)],
            "backward_at": backward._asdict() if backward else None,
        }

    def _files_for(self, holder: Holder) -> list[str]:
        """Returns the user's files that may name a holder. An attribute can be anywhere, and a variable only near."""
        root, functions = holder.largest.root, self._functions
        files = [call.file for call in self._calls if frames.is_users_file(call.file)]
        if len(holder.names) == 1:
            files = [root.call.file] if root.call and root.is_users else []
            # In a notebook, the functions that share a global are in the files of other cells.
            namespace = root.call.frame.f_globals if root.call and not root.function else None
            functions = [one for one in functions if one.__globals__ is namespace]
        return list(dict.fromkeys([*files, *(one.__code__.co_filename for one in functions)]))[:_MOST_SEARCHED_FILES]

    def _lines_that_add(self, holder: Holder) -> list[Line]:
        root, names = holder.largest.root, holder.names
        if not names or holder.identity.holds == holder_kinds.OPTIMIZER_STATE or root.reach is not Reach.NAMED:
            return []
        files = self._files_for(holder)
        found = self._sources.lines_that_add(files, names, root.function)
        return found or (self._sources.calls_on(files, names[-2], _METRIC_UPDATE_METHODS) if len(names) > 1 else [])

    def _cycle_through(self, root: Root) -> str | None:
        """Returns the path of the reference cycle that a garbage root is in."""
        if root.reach is not Reach.GARBAGE:
            return None
        for key, path in self._finder.best_paths([root]).items():
            if back := next((link for link, child in self._finder.links(key) if child == root.key), None):
                return masked(path.exact() + back.text)
        return None

    def _dead_variables(self) -> list[Root]:
        """Returns the user's variables, outside any model, that the source never reads again."""
        own = (root for root in self._roots if root.is_users and not root.is_in_model and root.name.isidentifier())
        return [
            root
            for root in own
            if root.call and not statement.may_be_used(root.name, root.call, self._sources, self._functions)
        ]

    def _blocks_only_of(self, dead: Sequence[Root]) -> set[Block]:
        """Returns the blocks that the `dead` variables lead to, and no other live root does."""
        if not dead or self._heap.stopped_by:
            return set()
        living = (root.key for root in self._roots if root not in dead and root.reach is not Reach.GARBAGE)
        in_use, unused = self._finder.reached_from(living), self._finder.reached_from(root.key for root in dead)
        by_block = self._holders.tensors.items()
        return {block for block, keys in by_block if in_use.isdisjoint(keys) and not unused.isdisjoint(keys)}

    def _saved_for_training(self) -> set[int]:
        """Returns the ids of all that autograd saved in those nodes whose gradient reaches a leaf that needs it."""
        objects, nodes = self._heap.objects, self._nodes
        if self._heap.stopped_by:  # The weights may lie beyond the last node that was met.
            return set(objects)
        leaves = ((key, tensors.accumulated_leaf(objects[key])) for key in nodes)
        wanted = [key for key, leaf in leaves if leaf is not None and self._models.wants_gradient(leaf)]
        needed = self._heap.leading_to(wanted, nodes)
        return self._finder.reached_from((key for key in needed if key in self._paths), avoiding=nodes)


def _blocks_on(device: str, heap: Heap, natives: list[int], named: set[int]) -> dict[int, Block]:
    """Returns the block of each tensor and storage, by its id."""
    blocks = {}
    for key in natives:
        thing = heap.objects[key]
        # A storage's Python object lives as long as its tensors do, and holds nothing unless a variable has it.
        if tensors.is_tensor(thing) or (key in named and issubclass(type(thing), torch.UntypedStorage)):
            block = tensors.block_of(thing)
            if block and block.device == device:
                blocks[key] = block
    return blocks
