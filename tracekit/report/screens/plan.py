"""The report on a plan."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from tracekit.parsers.text import clean
from tracekit.prose import plural
from tracekit.report.blocks import Headline, Screen
from tracekit.report.screens import whatif
from tracekit.scenario import Scenario
from tracekit.settings import SETTINGS
from tracekit.units import format_bytes, format_count
from tracekit.vocabulary.frameworks import DEEPSPEED
from tracekit.whatif.estimate import VERDICTS

if TYPE_CHECKING:
    from tracekit.runs.planning import PlanAnswer

# These are named under the headline where they differ from their defaults.
_OPTIONAL_KEYS = (
    "lora_rank",
    "quantization",
    "attention",
    "checkpointing",
    "fused_loss",
    "offload_optimizer",
    "offload_param",
)


def screen(answer: PlanAnswer) -> Screen:
    return whatif.under(_headline(answer), answer.prediction)


def _headline(answer: PlanAnswer) -> Headline:
    job, estimate = answer.plan.job, answer.prediction.after
    peak = f"a peak of {format_bytes(estimate.peak)}"
    outcome = f"{VERDICTS[estimate.fits]}, with {peak}" if estimate.room or estimate.fits is False else peak
    gpu = job.gpu or (f"{format_bytes(job.capacity)}" if job.capacity else None)
    model = f"{clean(job.sizes.name)}, {format_count(job.sizes.all_parameters)} parameters"
    lines = [", ".join(_settings(estimate.scenario)), whatif.where_it_peaks(estimate)]
    if estimate.fits != estimate.fits_gpu and estimate.host:
        lines.append(f"the GPU is not what lacks room, but the host's {format_bytes(estimate.host.ram or 0)} of RAM")
    lines += [*whatif.fragmentation(estimate), *_limits(answer)]
    title = f"{model}{_placement(estimate.scenario, gpu)}: {outcome} (simulated)"
    return Headline(title, whatif.severity_of(estimate), lines)


def _placement(job: Scenario, gpu: str | None) -> str:
    strategy = f", ZeRO-{job.zero_stage}" if job.framework == DEEPSPEED else ""
    if job.framework and job.framework != DEEPSPEED:
        strategy = f", {job.framework.upper()}"
    if gpu:
        return f"{strategy} on {job.world_size} x {gpu}"
    return f"{strategy} on {plural(job.world_size, 'GPU')}" if strategy else ""


def _settings(job: Scenario) -> Iterator[str]:
    passes = job.gradient_accumulation_steps
    yield f"micro-batch {job.micro_batch}" + (f" in {passes} passes" if passes > 1 else "")
    if job.sequence_length:
        yield f"{job.sequence_length:,} tokens"
    yield from (str(job.precision), str(job.optimizer))
    for key in _OPTIONAL_KEYS:
        if job.value(key) not in (None, SETTINGS[key].default):
            yield SETTINGS[key].label(job.value(key))


def _limits(answer: PlanAnswer) -> Iterator[str]:
    batch, length = answer.largest_micro_batch, answer.longest_sequence
    if batch is None:
        return
    if not batch and not length:
        yield "no micro-batch or length is sure to fit"
        return
    limits = [f"a micro-batch of up to {batch:,}"] if batch else []
    if length:
        is_models_own = length == answer.plan.job.sizes.longest_sequence
        limits.append(f"up to {length:,} tokens" + (", the model's longest" if is_models_own else ""))
    opening = (
        "there is room, if the cautions prove needless" if answer.prediction.after.is_unprovable else "sure to fit"
    )
    yield f"{opening}: {', or '.join(limits)}"
