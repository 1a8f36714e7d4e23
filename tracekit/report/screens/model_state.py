"""The table of model state (weights, gradients, optimizer state): what the settings imply, and what was measured."""

from __future__ import annotations

from collections.abc import Iterator

from tracekit.device import Device
from tracekit.fixes.for_host import offloaded_job
from tracekit.frameworks.deepspeed import sizing
from tracekit.memory.model_state import ExpectedState
from tracekit.prose import plural
from tracekit.report.blocks import Row, Table, category_row
from tracekit.units import format_bytes
from tracekit.vocabulary import categories

# Above this multiple of their expected size, ZeRO-2's gradients are taken for whole tensors. Padding adds less.
_WHOLE_GRADIENTS_RATIO = 1.1
_OMISSIONS_NAMED = 3


def model_state_table(device: Device, state: ExpectedState) -> Table:
    scenario, gpu, host = state.scenario, sizing.on_gpu(state.scenario), sizing.on_host(state.scenario)
    inferred = sum(device.peak.inferred.get(category, 0) for category in gpu) if device.peak else 0
    measured_header = "inferred" if inferred > sum(state.measured.values()) / 2 else "measured"
    columns = {"expected": gpu, measured_header: state.measured, "on the host": host if any(host.values()) else {}}
    columns = {name: sizes for name, sizes in columns.items() if sizes}
    rows = []
    for category in categories.MODEL_STATE:
        cells = [format_bytes(sizes[category]) if sizes[category] else "-" for sizes in columns.values()]
        rows.append(category_row(category, cells, _remark(state, category, gpu[category])))
    rows.append(Row("model state", [format_bytes(sum(sizes.values())) for sizes in columns.values()], strong=True))
    if any(host.values()):
        rows += _host_rows(device, blanks=len(columns) - 1)
    rows += _deepspeed_estimate_rows(device, state)
    noun = "trained parameters" if scenario.frozen_bytes else "parameters"
    ranks = plural(scenario.world_size, "rank") if device.facts.world_size else "ranks unknown"
    title = f"Model state per rank: {scenario.parameters / 1e6:,.1f}M {noun}, ZeRO-{scenario.zero_stage}, {ranks}"
    if state.assumptions:
        title += f" (assuming {' and '.join(state.assumptions)})"
    return Table(rows, list(columns), title)


def _remark(state: ExpectedState, category: str, expected: int) -> str:
    if not (state.measured and expected):
        return ""
    if not state.measured[category]:
        return "not in the capture"
    is_whole = state.measured[category] > _WHOLE_GRADIENTS_RATIO * expected
    if category == categories.GRADIENT and state.scenario.zero_stage == 2 and is_whole:
        return "a shard keeps the tensors it is cut from"
    return ""


def _host_rows(device: Device, blanks: int) -> Iterator[Row]:
    """Yields the host's memory, in the last column. `blanks` is the number of columns before it."""
    job = None if device.facts.host_resident and not device.failed else offloaded_job(device)
    for label, size, remark in (
        ("host, all of a rank", job and job.need.peak, "estimated, with pinning and the process itself"),
        ("host, one rank", device.facts.host_resident, "measured; the process's highest resident memory"),
        ("host in use", device.facts.host_used, "measured, by the whole machine"),
    ):
        if size:
            yield Row(label, [*[""] * blanks, format_bytes(size)], remark)


def _deepspeed_estimate_rows(device: Device, state: ExpectedState) -> Iterator[Row]:
    """Yields DeepSpeed's own estimate, with what it leaves out, and the peak to set beside it."""
    if state.deepspeeds_estimate is None:
        return
    left_out = {"frozen weights": state.scenario.frozen_share} if state.scenario.frozen_share else {}
    if device.peak:
        left_out |= {name: size for name, size in device.peak.by_category.items() if name not in categories.MODEL_STATE}
    omitted = ", ".join(
        f"{categories.in_words(name)} {format_bytes(size)}" for name, size in list(left_out.items())[:_OMISSIONS_NAMED]
    )
    remark = f"leaves out {omitted or 'activations, buckets and workspaces'}"
    yield Row("DeepSpeed estimates", [format_bytes(state.deepspeeds_estimate)], remark)
    if device.peak and state.measured:
        yield Row("peak", ["", format_bytes(device.peak.size)])
