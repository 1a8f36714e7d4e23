"""`tracekit.analyze()` and `tracekit.tune()`, and the `Analysis` of one run."""

from __future__ import annotations

import os
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal

import polars as pl

from tracekit.device import shown_devices
from tracekit.errors import TracekitError
from tracekit.inputs.sources import path_or_url
from tracekit.memory.segments import segments_at
from tracekit.report import terminal
from tracekit.report.export import json_documents, run_tables
from tracekit.report.screens import run as run_screen
from tracekit.rules.custom import Rules, load_rules
from tracekit.runs.load import load_run
from tracekit.runs.run import Run, choose_devices, timeline_of
from tracekit.runs.timeline import MemoryTimeline
from tracekit.runs.workers import Workers

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from tracekit.api.predictions import Prediction, Tuning

PathLike = str | os.PathLike[str]
Instant = int | Literal["peak", "oom"]


class Analysis:
    """What `analyze` found. `print()` it for the command's report, as `--all` gives it. Tables are made on first use.

    A method about one device takes `rank` and `device`, such as "cuda:1". By default it is about the one
    that ran out of memory, or else the fullest. A `plot_` method draws on `ax`, or on a new figure, and
    returns the axes. Where the input lacks the evidence, they raise `TracekitError`.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._last_history: MemoryTimeline | None = None  # Only one is kept, since each is large.

    @cached_property
    def allocations(self) -> pl.DataFrame:
        """One row per allocation, with its lifetime. Each device's rows are in the order of allocation."""
        return run_tables.allocations(self._run)

    @cached_property
    def holders(self) -> pl.DataFrame:
        """The Python references that hold each device's memory in a recording.

        They are those at its failure, or else after some steps.
        """
        return run_tables.holders(self._run)

    @cached_property
    def operators(self) -> pl.DataFrame:
        """Time and memory by operator. Backward's work counts towards the forward operator that it belongs to."""
        return run_tables.operators(self._run)

    @cached_property
    def modules(self) -> pl.DataFrame:
        """Time and memory by module, each including those inside it."""
        return run_tables.modules(self._run)

    @cached_property
    def timeline(self) -> pl.DataFrame:
        """Bytes by category after each of the allocator's events."""
        return run_tables.timeline(self._run)

    @cached_property
    def steps(self) -> pl.DataFrame:
        """Each step's time, by part. Steps that are not steady, such as warm-up, are left out."""
        return run_tables.steps(self._run)

    @cached_property
    def kernels(self) -> pl.DataFrame:
        """What ran on the GPU in a mean step, by kernel and launching operator."""
        return run_tables.kernels(self._run)

    @cached_property
    def collectives(self) -> pl.DataFrame:
        """A mean step's collectives by kind and group, divided into waiting for the last rank and transfer."""
        return run_tables.collectives(self._run)

    @cached_property
    def critical_path(self) -> pl.DataFrame:
        """The work that decides a mean step's length, by operator and line. Each device's rows sum to its step."""
        return run_tables.critical_path(self._run)

    @cached_property
    def series(self) -> pl.DataFrame:
        """Step time and memory over the whole run, from a recording, a log or nvidia-smi."""
        return run_tables.series(self._run)

    @cached_property
    def ranks(self) -> pl.DataFrame:
        """Each device's peak by category and step time by part."""
        return run_tables.ranks(self._run)

    @cached_property
    def findings(self) -> pl.DataFrame:
        """The findings, most important first."""
        return run_tables.findings(self._run)

    def whatif(
        self,
        *,
        capacity: int | str | None = None,
        gpu: str | None = None,
        host_ram: int | str | None = None,
        **settings: bool | float | str | None,
    ) -> Prediction:
        """Predicts memory and step time after a change, or with no change what a failed job's whole step needs.

        Args:
            capacity: The GPU's memory, in bytes or such as "80GiB". By default what the input shows.
            gpu: A card whose memory to use instead, such as "H100" or "A100-40GB".
            host_ram: One machine's RAM, which its ranks share. By default what the input shows.
            settings: The keys and values of `tracekit whatif --set`, such as micro_batch=2.
        """
        from tracekit.api.predictions import Prediction
        from tracekit.runs.predict import capacity_of, host_ram_of, predict_run

        with self._run.workspace.naming():
            return Prediction(predict_run(self._run, settings, capacity_of(capacity, gpu), host_ram_of(host_ram), gpu))

    def tune(
        self,
        *,
        capacity: int | str | None = None,
        gpu: str | None = None,
        host_ram: int | str | None = None,
        **settings: bool | float | str | None,
    ) -> Tuning:
        """Ranks the settings that keep the global batch, fastest that fits first.

        The arguments are as for `whatif`, and every candidate has the `settings`.
        """
        from tracekit.api.predictions import Tuning
        from tracekit.runs.predict import capacity_of, host_ram_of
        from tracekit.runs.tuning import tune_run

        with self._run.workspace.naming():
            return Tuning(tune_run(self._run, capacity_of(capacity, gpu), host_ram_of(host_ram), settings, gpu))

    def live_at(self, instant: Instant, *, rank: int | None = None, device: str | None = None) -> pl.DataFrame:
        """The rows of `allocations` that held memory at an instant, largest first.

        Args:
            instant: "peak", "oom", or an `event` of the timeline. Event -1 is the moment before the first.
        """
        history = self._history(rank, device)
        event = self._event(history, instant)
        start, end = pl.col("start_event"), pl.col("end_event")
        rows = run_tables.allocations_of(history.tables).filter(
            (start <= event).fill_null(True), (end > event).fill_null(True)
        )
        return rows.sort("size", descending=True, maintain_order=True)

    def plot_timeline(
        self,
        ax: Axes | None = None,
        *,
        x: Literal["event", "time"] = "event",
        rank: int | None = None,
        device: str | None = None,
    ) -> Axes:
        """Memory by category, stacked, over the allocator's events or over seconds."""
        from tracekit.report.plots import style, timeline

        if x not in ("event", "time"):
            raise ValueError(f'x is "event" or "time", not {x!r}')
        history = self._history(rank, device)
        if x == "time" and history.levels["time_ns"].has_nulls():
            raise self._error("the capture's events have no times", 'Plot with x="event"')
        timeline.draw(ax := ax or style.new_axes(timeline.HEIGHT), history, x == "time")
        return ax

    def plot_segments(
        self,
        ax: Axes | None = None,
        *,
        instant: Instant | None = None,
        rank: int | None = None,
        device: str | None = None,
    ) -> Axes:
        """The allocator's segments and their live and free blocks, by default at the failure or else at the peak."""
        from tracekit.report.plots import segments, style

        history = self._history(rank, device)
        event = self._event(history, ("peak" if history.failure is None else "oom") if instant is None else instant)
        if not (found := segments_at(history.memory, event)):
            raise self._error(f"no segment is known at event {event}", "Give a memory snapshot: a trace has none")
        segments.draw(ax := ax or style.new_axes(segments.HEIGHT), history, found, event)
        return ax

    def plot_ranks(self, ax: Axes | None = None) -> Axes:
        """Every device's peak by category, side by side."""
        from tracekit.report.plots import bars, style

        if not (devices := [device for device in shown_devices(self._run.devices) if device.peak]):
            raise self._error("no device has a peak", "Record a snapshot, or a trace with profile_memory=True")
        bars.ranks(ax := ax or style.new_axes(bars.HEIGHT), devices)
        return ax

    def plot_step_time(self, ax: Axes | None = None, *, rank: int | None = None, device: str | None = None) -> Axes:
        """The mean step's time by part."""
        from tracekit.report.plots import bars, style

        for chosen in choose_devices(self._run, rank, device):
            if chosen.time:
                bars.step_time(ax := ax or style.new_axes(bars.HEIGHT), chosen, chosen.time)
                return ax
        raise self._error("no step was timed", "Record a profiler trace with a schedule")

    def _history(self, rank: int | None, name: str | None) -> MemoryTimeline:
        """Returns the timeline of the most important device that matches and has one."""
        for device in choose_devices(self._run, rank, name):
            kept = self._last_history
            if history := kept if kept and kept.device is device else timeline_of(self._run, device):
                self._last_history = history
                return history
        raise self._error("no allocations were recorded", "Record a snapshot, or a trace with profile_memory=True")

    def _event(self, history: MemoryTimeline, instant: Instant) -> int:
        """Returns the number of the allocator's event that an instant stands for."""
        if instant == "peak":
            return history.peak
        if instant == "oom":
            if history.failure is None:
                raise self._error(f"the history of {history.device.label()} holds no failure", 'Ask for "peak"')
            return history.failure
        if not isinstance(instant, Integral) or not -1 <= instant <= history.last:
            raise ValueError(f'an instant is "peak", "oom" or an event from -1 to {history.last}, not {instant!r}')
        return int(instant)

    def _error(self, cause: str, remedy: str) -> TracekitError:
        return TracekitError(self._run.name, cause, remedy)

    def to_dict(self) -> dict[str, Any]:
        """The object that `tracekit analyze --json` prints."""
        return json_documents.run_document(self._run)

    def __str__(self) -> str:
        return terminal.render(run_screen.screen(self._run).everything())

    def _repr_html_(self) -> str:
        from tracekit.report import html

        return html.for_notebook(run_screen.screen(self._run))

    def __repr__(self) -> str:
        titles = [finding.claim.title for finding in self._run.findings]
        return f"<Analysis {titles[0]!r}>" if titles else "<Analysis>"


def analyze(*paths: PathLike, rules: Rules = (), jobs: int | None = None, scheduler: str | None = None) -> Analysis:
    """Explains one run.

    Args:
        paths: Files, folders, or tar or zip archives with its traces, snapshots, DeepSpeed config and logs, of any
            number of ranks. "-" is standard input, and a string may be an s3://, gs:// or https:// URL.
        rules: Category rules of your own, tried in order before the built-in ones: `Rule` objects,
            or paths of TOML files.
        jobs: How many ranks to read at once, each in a process of its own. By default one per core, up to 8.
        scheduler: The address of a Dask scheduler whose workers read the ranks instead.

    Raises:
        TracekitError: An input cannot be used.
    """
    if not paths:
        raise TypeError("analyze() needs at least one path")
    given = [path_or_url(os.path.expanduser(path)) for path in paths]  # noqa: PTH111 - A Path would mangle a URL.
    return Analysis(load_run(given, load_rules(rules), Workers(jobs, scheduler)))


def tune(
    *paths: PathLike,
    capacity: int | str | None = None,
    gpu: str | None = None,
    host_ram: int | str | None = None,
    **settings: bool | float | str | None,
) -> Tuning:
    """Ranks a run's settings that keep the global batch, fastest that fits first.

    Args:
        paths: The run's files, as for `analyze`.
        capacity: The GPU's memory, in bytes or such as "79GiB". By default what the input shows.
        gpu: A card whose memory to use instead, such as "H100".
        host_ram: One machine's RAM, which its ranks share. By default what the input shows.
        settings: Keys and values of `tracekit tune --set`, which every candidate must have.

    Raises:
        TracekitError: An input cannot be used, or no setting can help the job.
    """
    return analyze(*paths).tune(capacity=capacity, gpu=gpu, host_ram=host_ram, **settings)
