"""Fills in the JSON of a run, of a diff and of `tracekit.holders()`. json_schema.py gives its shape."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from tracekit.changes.deltas import MemoryChange, TimeChange
from tracekit.device import Device
from tracekit.evidence.job import JobFacts
from tracekit.evidence.walk import Walk
from tracekit.findings import host_bound
from tracekit.findings.finding import Finding
from tracekit.fixes.for_failure import fixes_for
from tracekit.fixes.instructions import instructions
from tracekit.frameworks.deepspeed import sizing
from tracekit.memory.holders import Holder
from tracekit.memory.labelled import Moment
from tracekit.memory.model_state import BucketSetting, ExpectedState
from tracekit.oom.accounting import Account
from tracekit.oom.verdict import Verdict
from tracekit.report.export import json_schema as schema
from tracekit.report.export.json_baseline import baseline_of
from tracekit.report.export.json_predictions import fix_entry
from tracekit.runs.run import Run
from tracekit.throughput import Throughput, throughput_of
from tracekit.timing.step_time import Timing, Traffic, UntracedSteps, sum_traffic
from tracekit.vocabulary import step_parts

if TYPE_CHECKING:
    from tracekit.gates.gate import Outcome
    from tracekit.runs.compare import ComparedRuns

_CHANGES_LISTED = 20
_JOB_FACTS = (
    "world_size", "parameters", "weight_bytes", "quantised", "lora_rank", "micro_batch", "sequence_length",
    "gradient_accumulation_steps", "checkpointing", "fused_loss", "zero_stage", "offload_optimizer", "offload_param",
    "optimizer",
)  # fmt: skip


def run_document(run: Run) -> dict[str, Any]:
    return schema.to_dict(
        schema.Analysis(
            schema=schema.VERSION,
            devices=[_device(device) for device in run.devices],
            findings=[_finding(finding) for finding in run.findings],
            notes=[str(note) for note in run.notes],
            baseline=baseline_of(run, _finding),
        )
    )


def diff_document(comparison: ComparedRuns) -> dict[str, Any]:
    change = comparison.change
    return schema.to_dict(
        schema.Diff(
            schema=schema.VERSION,
            summary=comparison.trade,
            memory=_memory_change(change.memory) if change.memory else None,
            time=_time_change(change.time) if change.time else None,
            regression=comparison.regression,
            settings=[schema.SettingChange(one.key, one.before, one.after, one.source) for one in comparison.settings],
            findings=[_finding(finding) for finding in comparison.findings],
            notes=[str(note) for note in comparison.notes],
        )
    )


def holders_document(walk: Walk, holders: Iterable[Holder]) -> dict[str, Any]:
    entries = [holder_entry(holder) for holder in holders]
    return schema.to_dict(schema.Holders(schema.VERSION, walk.device, entries, walk.stopped_by))


def with_gates(document: dict[str, Any], outcomes: Iterable[Outcome]) -> dict[str, Any]:
    """Returns the document of a run or a diff with the key `gates` added, if `--fail-on` gave any."""
    gates = [schema.Gate(outcome.gate.text, outcome.result.value, outcome.reason) for outcome in outcomes]
    return document | {"gates": [schema.to_dict(gate) for gate in gates]} if gates else document


def _finding(finding: Finding) -> schema.Finding:
    claim = finding.claim
    return schema.Finding(
        code=finding.code,
        severity=claim.severity,
        title=claim.title,
        rank=finding.rank,
        device=finding.device.name,
        evidence="\n".join(claim.evidence),
        fix="\n".join(finding.fixes),
        fixes=[fix_entry(one) for one in finding.instructions],
        wont_help="\n".join(claim.wont_help),
    )


def _device(device: Device) -> schema.Device:
    footprint = device.footprint
    return schema.Device(
        rank=device.rank,
        device=device.name,
        peak=_peak(device, device.peak) if device.peak else None,
        oom=_oom(device, device.oom) if device.oom else None,
        time=_time(device.time) if device.time else None,
        activities={activity.value: peak for activity, peak in footprint.activity_peaks.items()} if footprint else None,
        models=[schema.Model(model.role.value, model.size, model.line) for model in footprint.models]
        if footprint
        else None,
        micro_steps=footprint.micro_steps if footprint else None,
        optimizer_steps=footprint.optimizer_steps if footprint else None,
        buckets=_buckets(device.buckets) if device.buckets else None,
        model_state=_model_state(device.expected_state) if device.expected_state else None,
        simulated=device.facts.simulation is not None,
        throughput=_throughput(found) if (found := throughput_of(device)) else None,
        job=_job(device.facts.certain),
    )


def _throughput(found: Throughput) -> schema.Throughput:
    samples, tokens, tflops, share = (
        figure and round(figure, 4) for figure in (found.samples, found.tokens, found.tflops, found.peak_share)
    )
    return schema.Throughput(samples, tokens, found.counts_all_ranks, tflops, found.basis, share)


def _job(facts: JobFacts) -> dict[str, schema.Fact]:
    known = (name for name in _JOB_FACTS if name in facts.sources)
    return {name: schema.Fact(getattr(facts, name), facts.sources[name].name.lower()) for name in known}


def _peak(device: Device, peak: Moment) -> schema.Peak:
    return schema.Peak(
        bytes=peak.size,
        reserved_bytes=device.peak_reserved,
        setup_only=device.has_only_setup_readings,
        by_category=dict(peak.by_category),
        inferred_by_category=_inferred_by_category(peak),
        phase=peak.phase,
        layer=peak.layer,
        site=peak.site,
    )


def _oom(device: Device, verdict: Verdict) -> schema.Oom:
    moment, request, ranked = verdict.moment, verdict.request, device.ranked_fixes
    need = ranked.need if ranked else None
    return schema.Oom(
        cause=verdict.cause,
        during=moment.activity.value,
        culprit=verdict.culprit.name if verdict.culprit else None,
        inferred=verdict.composition is None or bool(verdict.culprit and verdict.culprit.is_inferred),
        form=verdict.message.form.value if verdict.message and verdict.message.form else None,
        request_bytes=verdict.account.request or None,
        live_bytes=moment.size,
        by_category=dict(moment.by_category),
        inferred_by_category=_inferred_by_category(moment),
        phase=moment.phase,
        layer=moment.layer,
        site=moment.site,
        holders=[holder_entry(holder) for holder in moment.holders],
        request_shape=list(request.shape) if request and request.shape is not None else None,
        request_dtype=request.dtype if request else None,
        statement=schema.Statement(request.own.place, request.own.text) if request and request.own else None,
        survived=verdict.survived,
        account=_account(verdict.account),
        need=schema.Need(need.peak, [need.low, need.high]) if need else None,
        largest_micro_batch=ranked.largest_micro_batch if ranked else None,
        fixes=[fix_entry(one) for one in instructions(fixes_for(device, verdict, ranked), device.facts)],
    )


def _inferred_by_category(moment: Moment) -> dict[str, int]:
    """Returns each category's inferred bytes, in the order of `by_category`."""
    return {name: moment.inferred[name] for name in moment.by_category if name in moment.inferred}


def holder_entry(holder: Holder) -> schema.Holder:
    """Returns one entry of `holders`, which is also a row of the table of that name."""
    found = holder.found
    return schema.Holder(
        path=holder.path,
        bytes=holder.size,
        count=holder.count,
        shape=None if holder.shape is None else list(holder.shape),
        dtype=holder.dtype,
        function=found.function if found else None,
        holds=found.holds if found else None,
        reach=found.reach if found else None,
        viewed_bytes=holder.used,
        shared_bytes=holder.shared,
        also=found.also if found else None,
        bytes_per_pass=holder.per_pass,
    )


def _account(account: Account) -> schema.Account:
    return schema.Account(
        cached_bytes=account.cached,
        rounding_bytes=account.rounding,
        largest_hole_bytes=account.largest_hole,
        outside_torch_bytes=account.outside_torch,
        other_processes_bytes=account.other_processes,
        free_bytes=account.free,
        cap_bytes=account.cap,
        capacity_bytes=account.capacity,
    )


def _buckets(buckets: BucketSetting) -> schema.Buckets:
    return schema.Buckets(buckets.size, buckets.elements, buckets.element_bytes, buckets.count, buckets.measured)


def _model_state(state: ExpectedState) -> schema.ModelState:
    return schema.ModelState(
        parameters=state.scenario.parameters,
        world_size=state.scenario.world_size,
        zero_stage=state.scenario.zero_stage,
        expected_gpu=sizing.on_gpu(state.scenario),
        expected_host=sizing.on_host(state.scenario),
        measured_gpu=dict(state.measured) or None,
        deepspeed_estimate_bytes=state.deepspeeds_estimate,
        assumptions=list(state.assumptions),
    )


def _time(time: Timing) -> schema.Time:
    directions = (step_parts.TO_DEVICE, step_parts.TO_HOST)
    copies = [time.moved(part, pinned=pinned) for part in directions for pinned in (True, False)]
    # Copies of which it is not known whether their memory was pinned come last.
    copies += [
        sum_traffic(part, (one for one in time.traffic if one.part == part and one.pinned is None))
        for part in directions
    ]
    collectives = time.moved(step_parts.COMMUNICATION)
    return schema.Time(
        steps=time.count,
        step_ms=_ms(time.step),
        by_part={part: _ms(length) for part, length in time.by_part.items()},
        other_by_cause={cause: _ms(length) for cause, length in time.other_by_cause.items()},
        by_timer={timer: _ms(length) for timer, length in time.by_timer.items()},
        left_out=[schema.LeftOutStep(step.name, step.reason, _ms(step.length)) for step in time.left_out],
        copies=[_copies(traffic) for traffic in copies if traffic.count],
        collectives=schema.Collectives(_ms(collectives.exposed), _overlapped_ms(collectives)),
        untraced=_untraced(time, time.untraced) if time.untraced else None,
    )


def _untraced(time: Timing, untraced: UntracedSteps) -> schema.Untraced:
    return schema.Untraced(
        steps=untraced.count,
        step_ms=_ms(untraced.step),
        step_ms_range=[_ms(min(untraced.medians)), _ms(max(untraced.medians))],
        mean_ms=_ms(untraced.with_pauses),
        bound_by=host_bound.bound_by(time),
    )


def _copies(traffic: Traffic) -> schema.Copies:
    return schema.Copies(
        direction=traffic.part,
        pinned=traffic.pinned,
        bytes=round(traffic.size),
        gb_per_s=traffic.gb_per_second and round(traffic.gb_per_second, 3),
        exposed_ms=_ms(traffic.exposed),
        overlapped_ms=_overlapped_ms(traffic),
    )


def _memory_change(memory: MemoryChange) -> schema.MemoryChange:
    return schema.MemoryChange(
        peak_delta_bytes=memory.delta,
        reserved_delta_bytes=memory.reserved_delta,
        before_bytes=memory.before.size,
        after_bytes=memory.after.size,
        noise_bytes=memory.noise,
        by_category=memory.by_category,
        by_holder=[schema.HolderChange(one.path, one.delta) for one in memory.holders[:_CHANGES_LISTED]],
        by_site=[
            schema.SiteChange(one.site or None, one.category, one.delta) for one in memory.sites[:_CHANGES_LISTED]
        ],
    )


def _time_change(time: TimeChange) -> schema.TimeChange:
    operators = list(time.by_operator.items())[:_CHANGES_LISTED]
    kernels = list(time.by_kernel.items())[:_CHANGES_LISTED]
    return schema.TimeChange(
        step_delta_ms=_ms(time.delta),
        before_ms=_ms(time.before.step),
        after_ms=_ms(time.after.step),
        noise_ms=_ms(time.noise),
        by_part={part: _ms(delta) for part, delta in time.by_part.items()},
        by_operator=[schema.OperatorChange(name, part, _ms(delta)) for (part, name), delta in operators],
        other_by_cause={cause: _ms(time.rise_in_gaps(cause)) for cause in step_parts.CAUSES},
        by_kernel=[
            schema.KernelChange(name, round(before.calls, 3), round(after.calls, 3), _ms(after.ms - before.ms))
            for name, (before, after) in kernels
            if before != after
        ],
        untraced=_untraced_change(time),
    )


def _untraced_change(time: TimeChange) -> schema.UntracedChange | None:
    change, before, after = time.untraced, time.before.untraced, time.after.untraced
    if not (change and before and after):
        return None
    return schema.UntracedChange(
        step_delta_ms=_ms(change.delta),
        before_ms=_ms(before.step),
        after_ms=_ms(after.step),
        noise_ms=_ms(change.noise),
        mean_delta_ms=_ms(after.with_pauses - before.with_pauses),
        steps=[before.count, after.count],
    )


def _overlapped_ms(traffic: Traffic) -> float:
    return _ms(max(0, traffic.busy - traffic.exposed))


def _ms(length: float) -> float:
    """Rounds milliseconds to the nanosecond. Adding 0.0 turns a negative zero into a plain one."""
    return round(float(length), 6) + 0.0
