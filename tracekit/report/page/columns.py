"""The columns of the page's tables. A column is shown only if it is defined here, so each has a meaning."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

import msgspec

from tracekit.vocabulary import categories, step_parts

# `FORMATS` in `assets/script/format.js` words each kind of figure.
Kind = Literal["text", "bytes", "bytes_change", "count", "decimal", "ms", "ms_change", "share"]


class Column(msgspec.Struct, frozen=True):
    title: str
    kind: Kind
    meaning: str
    summed: bool = False  # When the user filters the table, the page sums this column over the matches.


# Each table maps the name of a frame's column to how the page shows it.
Columns = dict[str, Column]

_DEVICE = {
    "rank": Column("rank", "count", "The process's rank in the job."),
    "device": Column("device", "text", "The GPU, or the host."),
}
_CATEGORY = Column("category", "text", "What the memory is. `tracekit explain` describes each.")
_PART = Column("part", "text", "The part of the step. Each instant belongs to one part.")
_OPERATOR = Column(
    "operator", "text", "The outermost operator that launched the GPU's work, or that kept the GPU waiting."
)
_PART_MEANINGS = {
    step_parts.COMPUTE: "Time in which a compute kernel runs.",
    step_parts.COMMUNICATION: "Time in which a collective runs, and no compute kernel.",
    step_parts.TO_DEVICE: "Time in which only a copy to the GPU runs.",
    step_parts.TO_HOST: "Time in which only a copy to the host runs.",
    step_parts.CPU_OPTIMIZER: "Time in which the GPU waits for the host's optimizer.",
    step_parts.ALLOCATOR: "Time in which the GPU waits for cudaMalloc, cudaFree and their kin.",
    step_parts.DATA_LOADING: "Time in which the GPU waits for the data loader.",
    step_parts.OTHER: "The rest. In a trace the GPU is idle; a log cannot tell its work from its idle time.",
}
_PARTS = {
    f"{part}_ms": Column(f"{step_parts.in_words(part)} (ms)", "ms", meaning) for part, meaning in _PART_MEANINGS.items()
}
_MEMORY_OF_CALLS = {
    "allocated_bytes": Column(
        "allocated", "bytes", "All that its calls allocated, forward and backward, freed or not."
    ),
    "kept_bytes": Column("kept", "bytes", "What its forward calls had not freed when they returned, summed over them."),
    "peak_bytes": Column("rise", "bytes", "The most that one call rose above the level at which it began."),
    "output_bytes": Column("output", "bytes", "The largest result of a forward call, where that can be told."),
}
_CALLS = Column("calls", "count", "Forward calls in the whole trace. A node that only backward runs counts its own.")

MODULES = {
    "module": Column("module", "text", "A module's figures include those of the modules under it."),
    "calls": _CALLS,
    "device_ms": Column("GPU (ms)", "ms", "All the GPU work that its calls launched, forward and backward.", True),
    "backward_device_ms": Column("GPU in backward (ms)", "ms", "Backward's part of that."),
    "wall_ms": Column("host (ms)", "ms", "How long its calls took on the host, forward and backward."),
    "backward_wall_ms": Column("host in backward (ms)", "ms", "Backward's part of that."),
    **_MEMORY_OF_CALLS,
}
OPERATOR_MEMORY = {
    "operator": Column("operator", "text", "An outermost call. Backward is charged to the operator that it undoes."),
    "calls": _CALLS,
    **_MEMORY_OF_CALLS,
}
OPERATOR_TIME = {
    "operator": _OPERATOR,
    "part": _PART,
    "step_ms": Column("per step (ms)", "ms", "Its time in that part of a mean step. The rows sum to the step.", True),
    "share": Column("share", "share", "That time as a share of the step."),
}
_CAUSE_MEANINGS = (
    "What the GPU waits for: the host to launch kernels, results to be read back, the disk of NVMe offload, or "
    "operators on CPU tensors."
)
IDLE_CAUSES = {
    "cause": Column("cause", "text", _CAUSE_MEANINGS),
    "operator": Column("operator", "text", "The call that read a result back, or else what the host was running."),
    "idle_ms": Column(
        "idle (ms)", "ms", "In a mean step. The rows are the longest stretches of the GPU's idle time.", True
    ),
}
_CRITICAL = Column("critical (ms)", "ms", "How much of that is on the critical path. The rest is hidden.")
_KERNEL = Column("kernel", "text", "A kernel, copy or collective, without its namespaces and arguments.")
KERNELS = {
    "kernel": _KERNEL,
    "class": Column("class", "text", "The kind of work, told from its name."),
    "operator": Column("launched by", "text", "The outermost operator that launched it, or else the backward node."),
    "precision": Column("precision", "text", "That of a product, an attention or a convolution."),
    "calls": Column("calls", "decimal", "In a mean step."),
    "device_ms": Column("runs (ms)", "ms", "How long it runs in a mean step, even beside other work.", True),
    "critical_ms": _CRITICAL,
    "tflop_per_s": Column("TFLOP/s", "decimal", "What a product or an attention achieves, where shapes were recorded."),
}
COLLECTIVES = {
    **_DEVICE,
    "kind": Column("kind", "text", "The collective operation."),
    "group": Column("group", "text", "The process group."),
    "group_size": Column("ranks", "count", "The size of the group."),
    "calls": Column("calls", "decimal", "In a mean step."),
    "message_bytes": Column("messages", "bytes", "The larger of each call's input and output, summed over a step."),
    "bus_gb_per_s": Column("bus (GB/s)", "decimal", "The bytes on each link, over the transfer's time."),
    "device_ms": Column("runs (ms)", "ms", "How long they run in a mean step, even beside other work."),
    "critical_ms": _CRITICAL,
    "overlapped_ms": Column("overlapped (ms)", "ms", "The time that they run beside compute kernels."),
    "exposed_ms": Column("exposed (ms)", "ms", "Their share of the step's communication."),
    "waiting_ms": Column("for the last rank (ms)", "ms", "The part of their time spent waiting for the last rank."),
    "transfer_ms": Column("transfer (ms)", "ms", "The rest of their time."),
    "ranks_compared": Column("compared", "count", "The ranks behind that division. Too few overstate the transfer."),
}
CRITICAL_PATH = {
    "operator": Column("operator", "text", "What runs while the rest of the step waits for it."),
    "part": _PART,
    "runs_on": Column("runs on", "text", "The host, the autograd thread, or a stream."),
    "line": Column("line", "text", "The function that ran or launched it, and yours that led there."),
    "path_ms": Column("critical (ms)", "ms", "Its time on the path of a mean step. The rows sum to the step.", True),
    "share": Column("share", "share", "That time as a share of the step."),
}
STEPS = {
    "step": Column("step", "count", "The step's number on the timeline."),
    "name": Column("in the trace", "text", "The profiler's own name for it, which findings and trace viewers use."),
    "step_ms": Column("length (ms)", "ms", "The whole step, which is the sum of its parts."),
    **_PARTS,
}
NODES = {
    "name": Column("node", "text", "The node's name in the graph."),
    "number": Column("number", "count", "Its place on the timeline."),
    "target": Column("target", "text", "The function, or the class of the module, that it calls."),
    "phase": Column("pass", "text", "Forward, backward, or the forward work that checkpointing does again."),
    "module": Column("module", "text", "The module that it runs in."),
    "category": Column("category", "text", "What the memory that it keeps is."),
    "ms": Column("time (ms)", "ms", "How long it takes, until both the host and the device are done.", True),
    "device_ms": Column("device (ms)", "ms", "The device's part of that."),
    "peak_above_start": Column("rise", "bytes", "The most that memory rose above the level at which it began."),
    "change": Column("kept", "bytes", "The change in allocated bytes once it has run."),
    "output": Column("output", "bytes", "The size of its result, even if that is a view."),
    "peak": Column("allocated", "bytes", "The most that was allocated in all while it ran."),
}
TIME_OF_RANKS = {**_DEVICE, "step_ms": Column("step (ms)", "ms", "The mean step. The parts sum to it."), **_PARTS}


def memory_of_ranks(category_names: Iterable[str]) -> Columns:
    """Returns the columns of the table of ranks' peaks, with one for each of these categories."""
    meanings = {name: categories.MEANINGS.get(name, "A category from your own rules.") for name in category_names}
    return {
        **_DEVICE,
        "peak_bytes": Column("peak", "bytes", "The most that was allocated. The categories sum to it."),
        "reserved_bytes": Column("reserved", "bytes", "The most that the allocator held, its cache included."),
        "oom_cause": Column("out of memory", "text", "The cause of the failure."),
        **{name: Column(categories.in_words(name), "bytes", f"At the peak. {text}") for name, text in meanings.items()},
    }


_BYTES_OF_BOTH = {
    "before_bytes": Column("before", "bytes", "At A's peak."),
    "after_bytes": Column("after", "bytes", "At B's peak."),
    "delta_bytes": Column("change", "bytes_change", "B less A.", True),
}
_MS_OF_BOTH = {
    "before_ms": Column("before (ms)", "ms", "In a mean step of A."),
    "after_ms": Column("after (ms)", "ms", "In a mean step of B."),
    "delta_ms": Column("change (ms)", "ms_change", "B less A.", True),
}
CATEGORY_CHANGES = {"category": _CATEGORY, **_BYTES_OF_BOTH}
SITE_CHANGES = {
    "site": Column("site", "text", "The line that allocated it, and your line that led there."),
    "category": _CATEGORY,
    **_BYTES_OF_BOTH,
}
HOLDER_CHANGES = {"path": Column("holder", "text", "The reference that keeps the memory alive."), **_BYTES_OF_BOTH}
PART_CHANGES = {"part": _PART, **_MS_OF_BOTH}
OPERATOR_CHANGES = {"operator": _OPERATOR, "part": _PART, **_MS_OF_BOTH}
KERNEL_CHANGES = {
    "kernel": _KERNEL,
    "before_calls": Column("calls before", "decimal", "In a mean step of A."),
    "after_calls": Column("calls after", "decimal", "In a mean step of B."),
    **_MS_OF_BOTH,
}
