"""What recording costs a training step outside the traced ones. Needs a GPU."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from statistics import median, quantiles

import click
import torch

import tracekit

# Width, sequences and tokens in each, of a 12-layer transformer.
JOBS = {"GPU-bound": (2048, 8, 2048), "mixed": (2048, 2, 1024), "host-bound": (1024, 1, 256)}
_STEPS = 3


def _training_step(width: int, batch: int, length: int) -> Callable[[], float]:
    where = {"device": "cuda", "dtype": torch.bfloat16}
    layers = [torch.nn.TransformerEncoderLayer(width, 16, 4 * width, batch_first=True, **where) for _ in range(12)]
    model, inputs = torch.nn.Sequential(*layers), torch.randn(batch, length, width, **where)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step() -> float:
        began = time.perf_counter()
        model(inputs).float().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        return (time.perf_counter() - began) * 1000

    return step


def _timed(step: Callable[[], float], recorded: bool) -> float:
    with tempfile.TemporaryDirectory() as folder, tracekit.recording(folder, steps=0) if recorded else nullcontext():
        step()
        return median(step() for _ in range(_STEPS))


@click.command()
@click.option("--rounds", default=20, show_default=True, type=click.IntRange(2))
def main(rounds: int) -> None:
    """Plain and recorded steps alternate in one process, since two processes differ by more than the cost."""
    click.echo(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for name, shape in JOBS.items():
        step = _training_step(*shape)
        _timed(step, recorded=False)
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        step()
        allocations = torch.cuda.memory_stats()["allocation.all.allocated"] - before
        pairs = [{on: _timed(step, on) for on in (n % 2 == 0, n % 2 == 1)} for n in range(rounds)]
        low, cost, high = quantiles(pair[True] / pair[False] - 1 for pair in pairs)
        plain = median(pair[False] for pair in pairs)
        click.echo(
            f"{name}: {plain:.1f} ms, {allocations} allocations, {cost:+.1%} (quartiles {low:+.1%}, {high:+.1%})"
        )


if __name__ == "__main__":
    main()
