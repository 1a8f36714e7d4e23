"""Times one walk of a large process that trains a transformer on the CPU: python -m benchmarks.walk."""

from __future__ import annotations

import gc
import resource
import statistics
import sys
from dataclasses import dataclass

import click
import torch

from tracekit.record.holders.walk import Failure, walk

_MARK_SECONDS = 5
_BYTES_PER_MB = 1_000_000
# The layers are narrow, since a walk's cost depends on the number of tensors and not on their size.
_LAYERS, _WIDTH, _HEADS = 48, 64, 4
_BATCH_SHAPE = (16, 2, _WIDTH)
_OBJECTS_IN_A_SAMPLE = 2


@dataclass
class Sample:
    tokens: list[int]


def peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@click.command()
@click.option("--objects", default=500_000, show_default=True, help="A data set fills the process up to so many.")
@click.option("--rounds", default=3, show_default=True)
def main(objects: int, rounds: int) -> None:
    """Exits with 1 if the median walk misses its mark, or stops early."""
    model = torch.nn.Sequential(*(torch.nn.TransformerEncoderLayer(_WIDTH, _HEADS, _WIDTH) for _ in range(_LAYERS)))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(_BATCH_SHAPE)).sum().backward()
    optimizer.step()
    # The walks see weights, gradients, the optimizer's state and a whole graph, as at a failure in the loss.
    loss = model(torch.randn(_BATCH_SHAPE)).sum()
    samples = [Sample([number]) for number in range((objects - len(gc.get_objects())) // _OBJECTS_IN_A_SAMPLE)]

    before = peak_resident_bytes()
    walks = [walk("cpu", Failure.now())]
    extra = peak_resident_bytes() - before
    walks += [walk("cpu", Failure.now()) for _ in range(rounds - 1)]
    loss.backward()

    first, seconds = walks[0], statistics.median(one["seconds"] for one in walks)
    click.echo(f"{first['objects']:,} objects, with {len(samples):,} samples and {len(first['blocks']):,} blocks")
    click.echo(f"{seconds:.2f} s (mark: under {_MARK_SECONDS} s), {extra / _BYTES_PER_MB:.0f} MB more resident memory")
    sys.exit(seconds >= _MARK_SECONDS or any(one["stopped_by"] for one in walks))


if __name__ == "__main__":
    main()
