"""Runs an FX graph node by node for `profile_graph`, and measures each node's time and memory."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves, tree_map_only

from tracekit.errors import TracekitError
from tracekit.record.graph_profile import GraphProfile, NodeProfile
from tracekit.vocabulary import categories

_MILLISECONDS_PER_SECOND = 1000


def profile(module: torch.nn.Module, inputs: tuple[Any, ...], warmup: int, repeats: int) -> GraphProfile:
    module = module.module if hasattr(module, "zero_optimization_stage") else module
    tensors = [item for item in (*tree_leaves(inputs), *module.parameters()) if isinstance(item, torch.Tensor)]
    device = next((tensor.device for tensor in tensors if tensor.is_cuda), torch.device("cpu"))
    graph, copies = _graph_of(module), _copies(inputs)
    runner = _Runner(module, graph, GraphMemory(module, [inputs, copies], device), warmup, repeats)
    buffers = [(buffer, buffer.detach().to("cpu", copy=True)) for buffer in module.buffers()]
    try:
        with torch.random.fork_rng([device] if runner.on_gpu else []):
            runner.run(*copies)
    finally:
        for buffer, value in buffers:
            buffer.data.copy_(value)
    outside = 0
    if runner.on_gpu:
        free, total = torch.cuda.mem_get_info(device)
        outside = max(0, total - free - torch.cuda.memory_reserved(device))
    return _across_ranks(GraphProfile(str(device), tuple(runner.profiles), outside, tuple(runner.levels)))


class _HooklessTracer(fx.Tracer):
    """Traces without running the modules' hooks. ZeRO-3's would try to gather weights for FX's proxies."""

    def call_module(self, module: torch.nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return super().call_module(module, module.forward, args, kwargs)


def _graph_of(module: torch.nn.Module) -> fx.Graph:
    try:
        return module.graph if isinstance(module, fx.GraphModule) else _HooklessTracer().trace(module)
    except Exception as error:  # Tracing runs the user's code on proxies, which can fail in any way.
        remedy = "Give a GraphModule, such as torch.export.export(module, inputs).module()"
        raise TracekitError(type(module).__name__, f"torch.fx cannot trace it ({error})", remedy) from error


def _copies(values: Any) -> Any:
    """Clones the tensors, since a node may work in place. Weights are left, being large and only read in forward."""

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        return tensor if isinstance(tensor, torch.nn.Parameter) else tensor.clone()

    return tree_map_only(torch.Tensor, copy, values)


def _timing_key(tensor: torch.Tensor) -> tuple[object, ...]:
    """Returns what an operator's time depends on."""
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad


def _milliseconds_since(began: float) -> float:
    return (time.perf_counter() - began) * _MILLISECONDS_PER_SECOND


@contextmanager
def _gathered(values: list[Any]) -> Iterator[None]:
    """Gathers any ZeRO-3 weights among `values` for the block, and then partitions them again."""
    partitioned = [
        item for item in values if getattr(getattr(item, "ds_status", None), "name", None) == "NOT_AVAILABLE"
    ]
    if partitioned:
        partitioned[0].all_gather(param_list=partitioned)
    try:
        yield
    finally:
        if partitioned:
            partitioned[0].partition(param_list=partitioned, has_been_updated=False)


def storages(values: Any, device: torch.device) -> dict[int, int]:
    """Returns the size of each storage that these values have on a device, by its address."""
    tensors = [item for item in tree_leaves(values) if isinstance(item, torch.Tensor) and item.layout == torch.strided]
    found = (tensor.untyped_storage() for tensor in tensors if tensor.device == device)
    return {storage.data_ptr(): storage.nbytes() for storage in found}


class GraphMemory:
    """Divides allocated memory into weights, inputs, workspaces and what was there before. The rest is activations."""

    def __init__(self, module: torch.nn.Module, inputs: Any, device: torch.device) -> None:
        self.device = device
        # ZeRO-3 keeps a weight's shard beside it, and the weight itself holds memory only while it is gathered.
        self._sharded = [weight for weight in module.parameters() if hasattr(weight, "ds_status")]
        whole = [weight for weight in module.parameters() if not hasattr(weight, "ds_status")]
        shards = [getattr(weight, "ds_tensor", None) for weight in self._sharded]
        self._weights = storages([whole, shards, list(module.buffers())], device)
        self._inputs = {
            address: size for address, size in storages(inputs, device).items() if address not in self._weights
        }
        self._workspace = 0
        known = self._weights | self._inputs | storages(self._sharded, device)
        self._allocated_before = max(0, self._allocated() - sum(known.values()))

    def _allocated(self) -> int:
        return int(torch.cuda.memory_allocated(self.device)) if self.device.type == "cuda" else 0

    @contextmanager
    def watching_workspaces(self) -> Iterator[None]:
        """Surrounds runs whose results are dropped. What they leave allocated is a library's workspace."""
        before = self._allocated()
        yield
        self._workspace += max(0, self._allocated() - before)

    def on_host(self, values: Any) -> dict[int, int]:
        """Returns the storages that count on the host, whose allocator keeps no totals: the weights and `values`."""
        return self._weights | storages([self._sharded, values], self.device)

    def by_category(self, level: int, values: Any) -> dict[str, int]:
        """Divides the `level` of allocated bytes into categories, while the graph holds `values`."""
        inputs = self._inputs.keys() if self.device.type == "cuda" else self._inputs.keys() & self.on_host(values)
        sizes = {
            categories.PARAMETER: sum(self._weights.values()),
            categories.PARAMETER_GATHERED: sum(storages(self._sharded, self.device).values()),
            categories.INPUT: sum(self._inputs[address] for address in inputs),
            categories.WORKSPACE: self._workspace,
            categories.BEFORE_CAPTURE: self._allocated_before,
        }
        sizes[categories.ACTIVATION] = level - sum(sizes.values())
        return {category: size for category, size in sizes.items() if size > 0}


class _Runner(fx.Interpreter):
    """Runs the graph once. Nodes with the same operator and shapes share one timing."""

    def __init__(
        self, module: torch.nn.Module, graph: fx.Graph, memory: GraphMemory, warmup: int, repeats: int
    ) -> None:
        super().__init__(module, graph=graph)
        self.profiles: list[NodeProfile] = []
        self.levels: list[dict[str, int]] = []
        self.on_gpu = memory.device.type == "cuda"
        self._memory, self._device, self._warmup, self._repeats = memory, memory.device, warmup, repeats
        self._times: dict[str, tuple[float, float]] = {}

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        return self.fetch_attr(target).forward(*args, **kwargs)

    def run_node(self, node: fx.Node) -> Any:
        if not node.op.startswith("call_"):
            return super().run_node(node)
        arguments = self.fetch_args_kwargs_from_env(node)
        layer = self.fetch_attr(str(node.target)) if node.op == "call_module" else None
        target = type(layer).__name__ if layer is not None else getattr(node.target, "__name__", str(node.target))

        def run(values: Any) -> Any:
            return getattr(self, node.op)(node.target, *values)

        with _gathered([*tree_leaves(arguments), *(layer.parameters() if layer is not None else ())]):
            shapes = tree_map_only(torch.Tensor, _timing_key, arguments)
            signature = repr((node.target if layer is None else (layer, layer.training), shapes))
            if signature not in self._times:
                with self._memory.watching_workspaces():
                    self._times[signature] = self._time(run, arguments)
            result, sizes = self._measure(run, arguments)
            self.levels.append(self._memory.by_category(sizes[0], list(self.env.values())))
        output = sum(
            item.numel() * item.element_size() for item in tree_leaves(result) if isinstance(item, torch.Tensor)
        )
        self.profiles.append(NodeProfile(node.name, target, *self._times[signature], *sizes, output))
        return result

    def _time(self, run: Callable[[Any], Any], arguments: Any) -> tuple[float, float]:
        samples = [self._time_once(run, _copies(arguments)) for _ in range(self._warmup + self._repeats)]
        device_ms, wall_ms = (statistics.median(column) for column in zip(*samples[self._warmup :], strict=True))
        return device_ms, wall_ms

    def _time_once(self, run: Callable[[Any], Any], arguments: Any) -> tuple[float, float]:
        if not self.on_gpu:
            began = time.perf_counter()
            run(arguments)
            length = _milliseconds_since(began)
            return length, length
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        stream = torch.cuda.current_stream(self._device)
        torch.cuda.synchronize(self._device)
        began = time.perf_counter()
        start.record(stream)
        run(arguments)
        end.record(stream)
        end.synchronize()
        return start.elapsed_time(end), _milliseconds_since(began)

    def _measure(self, run: Callable[[Any], Any], arguments: Any) -> tuple[Any, tuple[int, int, int]]:
        """Returns the node's result, and the bytes held before it, added by it and added at its peak."""
        if not self.on_gpu:  # The host's allocator keeps no counters, so only the graph's own values are counted.
            before = self._memory.on_host(list(self.env.values()))
            result = run(arguments)
            made = sum(size for address, size in storages(result, self._device).items() if address not in before)
            return result, (sum(before.values()), made, made)
        level = torch.cuda.memory_allocated(self._device)
        torch.cuda.reset_peak_memory_stats(self._device)
        result = run(arguments)
        now, most = torch.cuda.memory_allocated(self._device), torch.cuda.max_memory_allocated(self._device)
        return result, (level, now - level, most - level)


def _across_ranks(own: GraphProfile) -> GraphProfile:
    """Combines the profiles of all ranks: times are means, and bytes are maxima."""
    distributed = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1):
        return own
    ranks: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(ranks, own)
    if any([node.name for node in rank.nodes] != [node.name for node in own.nodes] for rank in ranks):
        raise TracekitError("profile_graph", "the ranks ran different graphs", "Give every rank the same module")
    nodes = []
    for same in zip(*(rank.nodes for rank in ranks), strict=True):
        _, _, device_ms, wall_ms, *sizes = zip(*same, strict=True)
        means = statistics.fmean(device_ms), statistics.fmean(wall_ms)
        nodes.append(NodeProfile._make((*same[0][:2], *means, *map(max, sizes))))
    # Each node's level is that of its fullest rank, and so are the level's parts.
    by_node = zip(*(rank.levels_by_category for rank in ranks), strict=True)
    levels = tuple(max(same, key=lambda level: sum(level.values())) for same in by_node)
    return GraphProfile(own.device, tuple(nodes), max(rank.outside_torch_bytes for rank in ranks), levels)
