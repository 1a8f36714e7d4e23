"""The page's header, which names the command, the runs and what they ran on."""

from __future__ import annotations

from collections.abc import Sequence
from posixpath import commonpath
from typing import NamedTuple

from tracekit.privacy import short_path
from tracekit.prose import plural
from tracekit.runs.compare import ComparedRuns
from tracekit.runs.run import Run
from tracekit.runs.tuning import TuneAnswer
from tracekit.units import format_bytes


class Header(NamedTuple):
    command: str
    runs: Sequence[str]  # A diff has two.
    facts: Sequence[str]


def of_run(run: Run) -> Header:
    return Header("analyze", [run.name], [*_gpu(run), *_job(run)])


def of_tuning(run: Run, answer: TuneAnswer) -> Header:
    """Names the machine that the job is tuned for, which need not be the one that it ran on."""
    estimate = answer.best.estimate
    facts = [f"{estimate.room} for PyTorch"]
    if estimate.host and estimate.host.ram:
        facts.append(f"{format_bytes(estimate.host.ram)} of RAM")
    return Header("tune", [run.name], [*facts, *(f"recorded on {gpu}" for gpu in _gpu(run)), *_job(run)])


def of_diff(comparison: ComparedRuns) -> Header:
    """Gives what both runs have once, and anything else with the letter of its side."""
    names = [run.name for run in comparison.runs]
    if all(name.startswith("/") for name in names):
        names = [short_path(name, commonpath(names)) for name in names]
    of_a, of_b = ([*_gpu(run), *_job(run)] for run in comparison.runs)
    facts = [fact if fact in of_b else f"A: {fact}" for fact in of_a]
    return Header("diff", names, [*facts, *(f"B: {fact}" for fact in of_b if fact not in of_a)])


def _gpu(run: Run) -> list[str]:
    device = run.devices[0]
    if device.gpu_model:
        return [device.gpu_model]
    capacity = device.capacity or (device.oom.account.capacity if device.oom else None)
    return [f"a GPU of {format_bytes(capacity)}"] if capacity else []


def _job(run: Run) -> list[str]:
    facts = run.devices[0].facts.certain
    found = []
    if ranks := facts.world_size:
        found.append(plural(ranks, "rank"))
    elif (seen := len({device.rank for device in run.devices})) > 1:
        found.append(plural(seen, "rank"))
    if facts.zero_stage:
        # A capture alone cannot tell stage 1 from stage 2.
        found.append("ZeRO" if facts.zero_stage == 2 and not facts.config else f"ZeRO-{facts.zero_stage}")
    if facts.simulation:
        found.append("simulated")
    return found
