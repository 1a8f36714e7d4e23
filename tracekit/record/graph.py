"""An FX graph run node by node, each with its own time and memory."""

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
from tracekit.record.public import GraphProfile, NodeProfile


def profile(module: torch.nn.Module, inputs: tuple[Any, ...], warmup: int, repeats: int) -> GraphProfile:
    module = module.module if hasattr(module, "zero_optimization_stage") else module
    tensors = [item for item in (*tree_leaves(inputs), *module.parameters()) if isinstance(item, torch.Tensor)]
    device = next((tensor.device for tensor in tensors if tensor.is_cuda), torch.device("cpu"))
    runner = _Runner(module, _graph_of(module), device, warmup, repeats)
    buffers = [(buffer, buffer.detach().to("cpu", copy=True)) for buffer in module.buffers()]
    try:
        with torch.random.fork_rng([device] * runner.on_gpu):
            runner.run(*_copies(inputs))
    finally:
        for buffer, value in buffers:
            buffer.data.copy_(value)
    outside = 0
    if runner.on_gpu:
        free, total = torch.cuda.mem_get_info(device)
        outside = max(0, total - free - torch.cuda.memory_reserved(device))
    return _across_ranks(GraphProfile(str(device), tuple(runner.profiles), outside))


class _HooklessTracer(fx.Tracer):
    """ZeRO-3's hooks would try to gather weights for FX's proxies."""

    def call_module(self, m: torch.nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return super().call_module(m, m.forward, args, kwargs)


def _graph_of(module: torch.nn.Module) -> fx.Graph:
    try:
        return module.graph if isinstance(module, fx.GraphModule) else _HooklessTracer().trace(module)
    except Exception as error:  # tracing runs the user's code on proxies, which can fail in any way
        remedy = "Give a GraphModule, such as torch.export.export(module, inputs).module()"
        raise TracekitError(type(module).__name__, f"torch.fx cannot trace it ({error})", remedy) from error


def _copies(values: Any) -> Any:
    """A node may work in place. Weights are too large to copy, and forward does not write to them."""
    return tree_map_only(torch.Tensor, lambda t: t if isinstance(t, torch.nn.Parameter) else t.clone(), values)


def _storages(values: Any) -> dict[int, int]:
    tensors = (item for item in tree_leaves(values) if isinstance(item, torch.Tensor) and item.layout == torch.strided)
    return {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}


@contextmanager
def _gathered(values: list[Any]) -> Iterator[None]:
    """ZeRO-3's weights are whole only around the node that uses them."""
    away = [item for item in values if getattr(getattr(item, "ds_status", None), "name", None) == "NOT_AVAILABLE"]
    if away:
        away[0].all_gather(param_list=away)
    try:
        yield
    finally:
        if away:
            away[0].partition(param_list=away, has_been_updated=False)


class _Runner(fx.Interpreter):
    def __init__(
        self, module: torch.nn.Module, graph: fx.Graph, device: torch.device, warmup: int, repeats: int
    ) -> None:
        super().__init__(module, graph=graph)
        self.profiles: list[NodeProfile] = []
        self.on_gpu = device.type == "cuda"
        self._device, self._warmup, self._repeats = device, warmup, repeats
        self._times: dict[str, tuple[float, float]] = {}

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        return self.fetch_attr(target).forward(*args, **kwargs)

    def run_node(self, n: fx.Node) -> Any:
        if not n.op.startswith("call_"):
            return super().run_node(n)
        arguments = self.fetch_args_kwargs_from_env(n)
        layer = self.fetch_attr(str(n.target)) if n.op == "call_module" else None
        target = type(layer).__name__ if layer is not None else getattr(n.target, "__name__", str(n.target))

        def run(values: Any) -> Any:
            return getattr(self, n.op)(n.target, *values)

        with _gathered([*tree_leaves(arguments), *(layer.parameters() if layer is not None else ())]):
            shapes = tree_map_only(torch.Tensor, lambda t: (t.shape, t.stride(), t.dtype, t.requires_grad), arguments)
            signature = repr((n.target if layer is None else (layer, layer.training), shapes))
            if signature not in self._times:
                self._times[signature] = self._time(run, arguments)
            result, sizes = self._measure(run, arguments)
        output = sum(
            item.numel() * item.element_size() for item in tree_leaves(result) if isinstance(item, torch.Tensor)
        )
        self.profiles.append(NodeProfile(n.name, target, *self._times[signature], *sizes, output))
        return result

    def _time(self, run: Callable[[Any], Any], arguments: Any) -> tuple[float, float]:
        samples = [self._time_once(run, _copies(arguments)) for _ in range(self._warmup + self._repeats)]
        device_ms, wall_ms = (statistics.median(column) for column in zip(*samples[self._warmup :], strict=True))
        return device_ms, wall_ms

    def _time_once(self, run: Callable[[Any], Any], arguments: Any) -> tuple[float, float]:
        if not self.on_gpu:
            began = time.perf_counter()
            run(arguments)
            return (length := (time.perf_counter() - began) * 1000), length
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        stream = torch.cuda.current_stream(self._device)
        torch.cuda.synchronize(self._device)
        began = time.perf_counter()
        start.record(stream)
        run(arguments)
        end.record(stream)
        end.synchronize()
        return start.elapsed_time(end), (time.perf_counter() - began) * 1000

    def _measure(self, run: Callable[[Any], Any], arguments: Any) -> tuple[Any, tuple[int, int, int]]:
        """The node's result, with the level, the change and the peak."""
        if not self.on_gpu:  # the host's allocator keeps no counters, so only the graph's own values are counted
            before = _storages([list(self.env.values()), list(self.module.parameters())])
            result = run(arguments)
            made = sum(size for address, size in _storages(result).items() if address not in before)
            return result, (sum(before.values()), made, made)
        level = torch.cuda.memory_allocated(self._device)
        torch.cuda.reset_peak_memory_stats(self._device)
        result = run(arguments)
        now, most = torch.cuda.memory_allocated(self._device), torch.cuda.max_memory_allocated(self._device)
        return result, (level, now - level, most - level)


def _across_ranks(own: GraphProfile) -> GraphProfile:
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
    return GraphProfile(own.device, tuple(nodes), max(rank.outside_torch_bytes for rank in ranks))
