"""The job of `endings.py`. Its arguments say when it runs out of memory, and what else it uses."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable

import torch

_STEPS = 30
_WIDTH = 256
_TOO_MANY_BYTES = 1 << 40


def _captured(model: torch.nn.Module, batch: torch.Tensor) -> Callable[[], None]:
    """Returns a function that replays the model as a CUDA graph, and checks its result."""
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        model(batch)
        with torch.cuda.graph(graph):
            output = model(batch)

    def replay() -> None:
        graph.replay()
        with torch.no_grad():
            torch.testing.assert_close(output, model(batch))

    return replay


def _profile_kernels(model: torch.nn.Module, batch: torch.Tensor) -> None:
    with torch.profiler.profile() as own:
        model(batch)
        torch.cuda.synchronize()
    kernels = [event for event in own.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    assert len(kernels) >= len(model), "the job's own profiler lost its kernels"


def main(failure: str, use: str) -> None:
    model = torch.nn.Sequential(*(torch.nn.Linear(_WIDTH, _WIDTH) for _ in range(20))).cuda()
    optimizer, fixed = torch.optim.AdamW(model.parameters()), torch.randn(32, _WIDTH, device="cuda")
    replay = _captured(model, fixed) if use == "graph-before" else None
    # The loader's pinning thread and NCCL's watchdog make CUDA calls of their own.
    threads = use == "threads"
    if threads:
        torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    samples = torch.randn(32 * _STEPS, _WIDTH)
    was_traced = False
    for step, batch in enumerate(
        torch.utils.data.DataLoader(samples, 32, num_workers=int(threads), pin_memory=threads)
    ):
        is_traced = torch.autograd._profiler_enabled()
        is_just_after, was_traced = was_traced and not is_traced, is_traced
        if use == "graph-after" and (is_just_after or step == _STEPS // 2):
            replay = _captured(model, fixed)
        if use == "own-profiler" and step == _STEPS // 2:
            _profile_kernels(model, fixed)
        if {"before": step == 1, "in": is_traced, "just-after": is_just_after, "after": step == _STEPS - 1}[failure]:
            print(time.time())
            torch.empty(_TOO_MANY_BYTES, dtype=torch.uint8, device="cuda")
        loss = model(batch.cuda()).mean()
        loss.backward()
        if threads:
            torch.distributed.all_reduce(loss.detach())
        if replay:
            replay()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    main(*sys.argv[1:])
