"""A capture: one process's snapshot or trace, as tables that do not depend on the file's format."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import polars as pl

from tracekit.evidence.job import JobFacts
from tracekit.evidence.stacks import Stacks
from tracekit.evidence.walk import Walk
from tracekit.vocabulary.note import Note

# These are the actions of allocator events.
ALLOC = "alloc"
FREE = "free"  # the program let go of the block
RELEASE = "release"  # the allocator may hand it out again: later than FREE if another stream used it
RESERVE = "reserve"  # the allocator got memory from the driver
UNRESERVE = "unreserve"  # it gave memory back
OOM = "oom"
ACTIONS = (ALLOC, FREE, RELEASE, RESERVE, UNRESERVE, OOM)

# One row per allocator event, in order within each device.
EVENTS = pl.Schema(
    {
        "device": pl.Categorical(),
        "action": pl.Enum(ACTIONS),
        "address": pl.UInt64(),
        "size": pl.Int64(),
        "stream": pl.UInt64(),
        "time_ns": pl.Int64(),  # since the Unix epoch, where the file allows
        "thread": pl.UInt32(),
        "stack": pl.UInt32(),
        "total_allocated": pl.Int64(),  # the allocator's own counters after the event
        "total_reserved": pl.Int64(),
        "device_free": pl.Int64(),  # what the driver had left at an OOM
    }
)

# These are the kinds of span.
OPERATOR = "operator"
ANNOTATION = "annotation"
MODULE = "module"
LAUNCH = "launch"  # a runtime call that put work on a GPU
RUNTIME = "runtime"  # any other runtime call

# What ran on host threads. Of Python's calls, it has only those of modules.
SPANS = pl.Schema(
    {
        "name": pl.Categorical(),
        "kind": pl.Enum([OPERATOR, ANNOTATION, MODULE, LAUNCH, RUNTIME]),
        "thread": pl.UInt32(),
        "start_ns": pl.Int64(),
        "end_ns": pl.Int64(),
        "sequence": pl.Int64(),  # shared by a forward operator and its backward node
        "shapes": pl.Categorical(),  # of an operator's inputs, as JSON
        "element": pl.Categorical(),  # the type of the first, for matrix products, attention and collectives
        "causal": pl.Boolean(),  # for attention
    }
)
# The Python calls of the busiest thread, without wrappers that only pass a call on.
PYTHON_CALLS = pl.Schema(
    {
        "place": pl.Categorical(),  # the function and where it starts, in a few words
        "file": pl.Categorical(),
        "by_user": pl.Boolean(),
        "start_ns": pl.Int64(),
        "end_ns": pl.Int64(),
    }
)

# These are the kinds of work on a GPU.
KERNEL = "kernel"
COLLECTIVE = "collective"
TO_DEVICE = "host_to_device"
TO_HOST = "device_to_host"
ON_DEVICE = "on_device"  # a copy within the device, or a memset

# What ran on GPUs.
GPU_WORK = pl.Schema(
    {
        "device": pl.Categorical(),
        "kind": pl.Enum([KERNEL, COLLECTIVE, TO_DEVICE, TO_HOST, ON_DEVICE]),
        "name": pl.Categorical(),
        "start_ns": pl.Int64(),
        "end_ns": pl.Int64(),
        "size": pl.Int64(),
        "pinned": pl.Boolean(),  # the host side of a copy, where the trace says
        "launch_ns": pl.Int64(),
        "thread": pl.UInt32(),  # that launched it
        "launched_ns": pl.Int64(),  # when the call that launched it returned
        "stream": pl.UInt32(),
        "collective": pl.Categorical(),  # these three as the trace names them, where it does
        "group": pl.Categorical(),
        "group_size": pl.Int64(),
    }
)

# The allocator's segments when the capture ended.
SEGMENTS = pl.Schema(
    {
        "device": pl.Categorical(),
        "address": pl.UInt64(),
        "size": pl.Int64(),
        "private": pl.Boolean(),  # of a CUDA graph or a MemPool: its idle blocks serve nobody else
        "pool": pl.String(),  # tells those pools apart
    }
)
# The blocks in use when the capture ended.
BLOCKS = pl.Schema(
    {
        "device": pl.Categorical(),
        "address": pl.UInt64(),
        "size": pl.Int64(),
        "stack": pl.UInt32(),
    }
)
# The blocks that the recorder saw the model, the optimizer and the engine hold, at one instant.
OWNERS = pl.Schema(
    {
        "device": pl.Categorical(),
        "address": pl.UInt64(),
        "size": pl.Int64(),
        "category": pl.String(),
        "owner": pl.String(),
        "time_ns": pl.Int64(),
    }
)
# What a simulation knows of each block, by the position of its allocation among the events.
TENSORS = pl.Schema(
    {
        "born": pl.Int64(),
        "stated_rule": pl.String(),  # names its label, where no rule has to find that
        "module": pl.String(),
        "layer": pl.Int64(),
        "shape": pl.List(pl.Int64()),
        "dtype": pl.String(),
    }
)


def table_of(schema: pl.Schema, height: int = 0, **columns: Any) -> pl.DataFrame:
    """Returns a table of `schema` with the given columns. The others are filled with `height` nulls."""
    return pl.DataFrame(
        [
            pl.Series(name, columns[name], dtype=dtype)
            if isinstance(columns.get(name), list)
            else columns[name].cast(dtype).alias(name)
            if name in columns
            else pl.repeat(None, height, dtype=dtype, eager=True).alias(name)
            for name, dtype in schema.items()
        ]
    )


@dataclass(frozen=True)
class Contents:
    """The kinds of evidence that a capture has. Later stages ask this, and never which format it came from."""

    # It has what ran on the host's threads and on the GPUs, and so can give step time.
    operators: bool = False
    # Its memory events are timed by the same clock as its operators.
    operator_clock: bool = False
    # Its allocations say which stream they are for, which decides the blocks that they can reuse.
    streams: bool = False
    # Sizes are the bytes that were asked for. Otherwise they are whole blocks, up to 1 MiB larger.
    requested_sizes: bool = False
    # It lists each block that is alive at its end. Otherwise what is older than the capture is only a total.
    older_blocks: bool = False
    # A Python frame gives the line that ran, and not the line where its function starts.
    running_lines: bool = False

    @property
    def can_replay_allocator(self) -> bool:
        """Whether it has what the allocator's model needs to place each request as the real allocator did."""
        return self.streams and self.requested_sizes


@dataclass(frozen=True, eq=False)
class Capture:
    """One process's recording."""

    path: Path
    events: pl.DataFrame
    stacks: Stacks
    contents: Contents
    spans: pl.DataFrame = field(default_factory=lambda: table_of(SPANS))
    gpu_work: pl.DataFrame = field(default_factory=lambda: table_of(GPU_WORK))
    python_calls: pl.DataFrame = field(default_factory=lambda: table_of(PYTHON_CALLS))
    segments: pl.DataFrame = field(default_factory=lambda: table_of(SEGMENTS))
    blocks: pl.DataFrame = field(default_factory=lambda: table_of(BLOCKS))
    owners: pl.DataFrame = field(default_factory=lambda: table_of(OWNERS))
    walks: tuple[Walk, ...] = ()  # These and `owners` come from the sidecar.
    # Only a plan has these two. It states the facts of its job, and nothing is inferred for it.
    tensors: pl.DataFrame | None = None
    planned: JobFacts | None = None
    rank: int | None = None
    world_size: int | None = None
    main_device: str = "cuda:0"  # the one to name if the capture holds no memory at all
    capacities: dict[str, int] = field(default_factory=dict)  # Each device's total memory, in bytes.
    gpu_model: str | None = None
    expandable_segments: bool | None = None
    allocator_settings: dict[str, int | float | bool | str] = field(default_factory=dict)
    # Whether operators were seen to work on 16-bit floats; None if no types were recorded.
    half_precision: bool | None = None
    pinned_peak: int | None = None  # The most that the allocator of pinned host memory held.
    lacks_history: bool = False  # It was made without recording allocations.
    notes: tuple[Note, ...] = ()

    def devices(self) -> list[str]:
        """Returns the devices that have memory in the capture, GPUs first."""
        names = {*self.events["device"].unique(), *self.segments["device"].unique()}
        return sorted(names, key=lambda name: (name == "cpu", name))
