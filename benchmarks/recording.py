"""What recording costs a training step outside the traced ones. Needs a GPU."""

from __future__ import annotations

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from multiprocessing.connection import Connection
from statistics import median

import click
import torch

import tracekit

# Each job is a 12-layer transformer, given by its width, its sequences and the tokens in each.
JOBS = {"GPU-bound": (2048, 8, 2048), "mixed": (2048, 2, 1024), "host-bound": (1024, 1, 256)}
_STEPS = 3
# By this step the trace is over, and the start of the history is saved.
_STEPS_TO_PASS_THE_TRACE = 21
# The three processes are plain, recorded with no trace, and recorded as by default.
_TRACED_STEPS = (None, 0, 3)

Shape = tuple[int, int, int]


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


def _serve(shape: Shape, traced_steps: int | None, orders: Connection) -> None:
    """Times a few steps whenever it is asked to. With `traced_steps` of None it is not recorded."""
    step = _training_step(*shape)
    with (
        tempfile.TemporaryDirectory() as folder,
        nullcontext() if traced_steps is None else tracekit.recording(folder, steps=traced_steps),
    ):
        for _ in range(_STEPS_TO_PASS_THE_TRACE):
            step()
        orders.send(None)
        while orders.recv():
            step()
            orders.send(median(step() for _ in range(_STEPS)))


def _take_turns(shape: Shape, rounds: int) -> list[float]:
    """Returns a plain step's time, and what recording adds to it with no trace and after one."""
    pipes = [multiprocessing.Pipe() for _ in _TRACED_STEPS]
    fork = multiprocessing.get_context("fork")
    jobs = [
        fork.Process(target=_serve, args=(shape, steps, theirs))
        for steps, (_, theirs) in zip(_TRACED_STEPS, pipes, strict=True)
    ]
    for job, (ours, _) in zip(jobs, pipes, strict=True):
        job.start()
        ours.recv()

    def ask(pipe: Connection) -> float:
        pipe.send(True)
        return float(pipe.recv())

    times = [[ask(ours) for ours, _ in pipes] for _ in range(rounds)]
    for job, (ours, _) in zip(jobs, pipes, strict=True):
        ours.send(False)
        job.join()
    costs = [median(turn[index] / turn[0] - 1 for turn in times) for index in (1, 2)]
    return [median(turn[0] for turn in times), *costs]


def _spread(costs: Sequence[float]) -> str:
    return f"{median(costs):+.1%} (from {min(costs):+.1%} to {max(costs):+.1%})"


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(JOBS)))
@click.option("--rounds", default=20, show_default=True, type=click.IntRange(1), help="Turns that each process takes.")
@click.option("--repeats", default=5, show_default=True, type=click.IntRange(1), help="Sets of processes for each job.")
def main(names: Sequence[str], rounds: int, repeats: int) -> None:
    """Prints what recording costs each job.

    A shared host's speed drifts by more than that, so plain and recorded processes take turns on the same two cores.
    """
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-2:])
    for name in names or JOBS:
        plain, untraced, traced = zip(*(_take_turns(JOBS[name], rounds) for _ in range(repeats)), strict=True)
        click.echo(f"{name}: {median(plain):.1f} ms; no trace {_spread(untraced)}; after a trace {_spread(traced)}")
    click.echo(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")


if __name__ == "__main__":
    main()
