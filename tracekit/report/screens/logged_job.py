"""What a log says of its job, and of its memory over the whole run."""

from __future__ import annotations

from collections.abc import Iterator

from tracekit.device import Device
from tracekit.evidence.arguments import Arguments
from tracekit.evidence.job import JobFacts
from tracekit.evidence.series import MEMORY_COLUMNS, Series
from tracekit.oom.from_figures.state import model_size
from tracekit.prose import plural
from tracekit.report.blocks import Row, Table
from tracekit.units import FP32_BYTES, HALF_BYTES, format_bytes, format_count

_BITS = {HALF_BYTES: 16, FP32_BYTES: 32}
_SERIES_SHOWN = 8  # One machine has so many GPUs.


def job_table(device: Device) -> Table:
    """Returns the facts that a verdict from a log rests on, so that a reader can check them."""
    facts = device.facts
    given = facts.given
    parts = {"model": _model(facts, given), "batch": _batch(facts, given), "set-up": _set_up(facts, given)}
    rows = [Row(label, (), text) for label, found in parts.items() if (text := ", ".join(found))]
    return Table(rows if facts.arguments or facts.dimensions else [], title="The job, as the input states it")


def _model(facts: JobFacts, given: Arguments) -> Iterator[str]:
    if name := given.model_name or (facts.model_config and facts.model_config.model_type):
        yield name.rpartition("/")[2]
    if size := model_size(facts):
        yield f"{'about ' if size.source else ''}{format_count(size.parameters)} parameters"
    if facts.quantised:
        yield f"{given.quantization_bits}-bit" if given.quantization_bits else "quantised"
    elif facts.weight_bytes in _BITS:
        yield f"{_BITS[facts.weight_bytes]}-bit"
    if facts.adapters:
        yield f"adapters of rank {facts.lora_rank}" if facts.lora_rank else "adapters"


def _batch(facts: JobFacts, given: Arguments) -> Iterator[str]:
    if facts.micro_batch:
        passes = facts.gradient_accumulation_steps or 1
        yield f"micro-batch {facts.micro_batch}" + (f" in {passes} passes" if passes > 1 else "")
    if given.lengths:
        yield f"up to {' or '.join(f'{length:,}' for length in given.lengths)} tokens"


def _set_up(facts: JobFacts, given: Arguments) -> Iterator[str]:
    if facts.zero_stage:
        yield f"ZeRO-{facts.zero_stage}"
    elif facts.strategy:
        yield facts.state_model.title
    if facts.world_size:
        yield plural(facts.world_size, "rank")
    switches = {
        "offload": facts.optimizer_on_host,
        "checkpointing": facts.checkpointing,
        "fused loss": facts.fused_loss,
    }
    yield from (name for name, is_on in switches.items() if is_on)
    yield from filter(None, [facts.optimizer, given.attention and f"{given.attention} attention", given.gpu])


def memory_table(device: Device) -> Table:
    """Returns a row for each measure of memory that was followed through the run."""
    rows = [row for series in device.series for row in _memory_rows(series)]
    return Table(rows[:_SERIES_SHOWN], ("first", "last", "highest"), "Memory over the run")


def _memory_rows(series: Series) -> Iterator[Row]:
    for column in MEMORY_COLUMNS:
        if sizes := series.rows[column].drop_nulls().to_list():
            cells = [format_bytes(size) for size in (sizes[0], sizes[-1], max(sizes))]
            yield Row(column.removesuffix("_bytes"), cells, f"according to {series.source}")
