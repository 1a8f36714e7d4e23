"""The report on one run. It opens with the failure, else with the largest loss of time, else with the peak."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tracekit.device import Device, shown_devices
from tracekit.findings import (
    leading,
    memory_growth,
    no_memory_events,
    out_of_memory,
    oversized_comm_buffers,
    peak_memory,
    rank_imbalance,
    straggler,
)
from tracekit.findings.finding import Finding
from tracekit.prose import plural
from tracekit.report.blocks import Block, Headline, Screen, Table, advice_of, headline_of, is_empty
from tracekit.report.screens import logged_job, memory, ranks
from tracekit.report.screens.graph import graph_tables
from tracekit.report.screens.holders import holders_table
from tracekit.report.screens.model_state import model_state_table
from tracekit.report.screens.step_time import step_time_table, throughput_table
from tracekit.runs import caveats
from tracekit.runs.run import Run
from tracekit.vocabulary import causes

# The table of what the memory holds is the evidence for these findings.
_OF_MEMORY = (out_of_memory.CHECK.code, peak_memory.CHECK.code, memory_growth.CHECK.code)
_REMARKS_ON_RANKS = {straggler.CHECK.code: "late", rank_imbalance.CHECK.code: "holds more than the others"}

Group = list[Finding]


def screen(run: Run) -> Screen:
    devices, groups = shown_devices(run.devices), _grouped(run.findings)
    lead = leading(run.findings)
    timed = next((device for device in devices if device.steady_time), None)
    if lead:
        first = next(group for group in groups if lead in group)
        groups.remove(first)
        answer = [*_finding_blocks([lead, *(one for one in first if one is not lead)], run, is_lead=True)]
    else:
        answer = _without_a_verdict(run, timed)
    details = [block for group in groups for block in _finding_blocks(group, run, is_lead=False)]
    details += [table for table in _tables(run, timed) if not _is_among(table, [*answer, *details])]
    also = list(_also(run, lead, groups, timed))
    topic = lead.code if lead and lead.claim.severity != "info" else None
    # The finding about missing history already says what its note would.
    notes = [note for note in run.notes if note.kind != caveats.NO_HISTORY]
    return Screen(answer, details, also=also, topic=topic).with_notes(notes)


def _without_a_verdict(run: Run, timed: Device | None) -> list[Block]:
    if timed:
        table = step_time_table(timed, len(shown_devices(run.devices)) > 1)
        is_traced = timed.steady_time is not None and timed.steady_time.is_traced
        line = "no known cause of lost time stands out" if is_traced else "only a trace shows what the GPU waits for"
        return [Headline(table.title, "info", [line]), Table(table.rows)]
    if followed := _followed(run):
        title = "The input follows the memory through the run, and shows no step time"
        return [Headline(title, "info"), logged_job.memory_table(followed)]
    return [Headline("The input shows neither PyTorch's memory nor step time", "info")]


def _is_among(table: Block, shown: Sequence[Block]) -> bool:
    return isinstance(table, Table) and any(isinstance(one, Table) and one.rows == table.rows for one in shown)


def _grouped(findings: Sequence[Finding]) -> list[Group]:
    """Groups the findings by code, and failures by cause too. Most ranks have the same, and a group is shown once."""
    groups: dict[tuple[str, str | None], Group] = {}
    for finding in findings:
        cause = finding.device.oom.cause if finding.device.oom else None
        if finding.code == oversized_comm_buffers.CHECK.code and cause == causes.COMM_BUFFERS:
            continue  # The verdict says it.
        key = finding.code, cause if finding.code == out_of_memory.CHECK.code else None
        groups.setdefault(key, []).append(finding)
    return list(groups.values())


def _finding_blocks(group: Group, run: Run, is_lead: bool) -> Iterator[Block]:
    """Yields the headline of a group's first finding, the table that backs it, and its advice."""
    first, devices = group[0], shown_devices(run.devices)
    where = []
    if len(devices) > 1 and first.code != straggler.CHECK.code:
        others = f" and {plural(len(group) - 1, 'other device')}" if len(group) > 1 else ""
        where.append(f"on {first.device.label()}{others}")
    is_optional = first.code == peak_memory.CHECK.code
    yield headline_of(first, where, with_code=not is_lead)
    if is_lead or is_optional:
        yield from _evidence_for(first, run)
    yield advice_of(first, "Try" if is_optional else "Do")


def _evidence_for(finding: Finding, run: Run) -> Iterator[Table]:
    device, devices = finding.device, shown_devices(run.devices)
    moment = device.oom.moment if device.oom else device.peak
    if finding.code == straggler.CHECK.code:
        yield ranks.time_by_rank(devices, _remarks_on_ranks(run, straggler.CHECK.code), is_brief=True)
    elif finding.code in _OF_MEMORY and moment:
        if moment.holders:
            yield replace(holders_table(moment.holders), title="What keeps the memory alive")
        else:
            yield memory.categories_table(device, moment)
        if device.oom and not device.footprint:
            yield logged_job.job_table(device)
    elif finding.claim.ms and device.steady_time and not finding.claim.is_over_the_run:
        yield step_time_table(device, name_device=False)


def _remarks_on_ranks(run: Run, code: str) -> dict[Device, str]:
    named = (one for one in run.findings if one.code == code and one.claim.rank is not None)
    return {finding.device: _REMARKS_ON_RANKS[code] for finding in named}


def _also(run: Run, lead: Finding | None, groups: Sequence[Group], timed: Device | None) -> Iterator[str]:
    """Yields a line on each other problem, and on whichever of the peak and the step time the answer leaves out."""
    has_failed = run.ending is not None
    is_one_of_several = len(shown_devices(run.devices)) > 1
    for first, *others in groups:
        claim = first.claim
        # The steps before a failure are mostly warm-up, and their speed is not the question.
        if has_failed and claim.severity != "error" and (claim.ms or first.code == no_memory_events.CHECK.code):
            continue
        if claim.severity != "info" or claim.ms or first.code == peak_memory.CHECK.code:
            yield claim.title + (
                f" (on {first.device.label()})" if is_one_of_several and claim.ms and not others else ""
            )
    if timed and lead and not (has_failed or lead.claim.ms):
        yield step_time_table(timed, len(shown_devices(run.devices)) > 1).title


def _followed(run: Run) -> Device | None:
    """Returns the first device whose memory was read again and again, if no capture shows it better."""
    followed = next(
        (one for one in shown_devices(run.devices) if any(series.has_memory for series in one.series)), None
    )
    return followed if followed and not followed.footprint else None


def _tables(run: Run, timed: Device | None) -> Iterator[Block]:
    """Yields every table that there is of the run."""
    device, devices = run.devices[0], shown_devices(run.devices)
    moment = device.oom.moment if device.oom else device.peak
    if moment:
        yield memory.categories_table(device, moment, "Memory by category")
    if device.footprint:
        yield from memory.activities_and_models(device.footprint)
    if len(devices) > 1:
        yield ranks.memory_by_rank(devices, _remarks_on_ranks(run, rank_imbalance.CHECK.code))
        yield ranks.time_by_rank(devices, _remarks_on_ranks(run, straggler.CHECK.code))
    if timed:
        table = step_time_table(timed, len(devices) > 1)
        yield table
        if is_empty(table) and leading(run.findings):  # A step that nothing divides has only its title.
            yield Headline(table.title, "info")
    if not device.failed:
        yield throughput_table(timed or device)
    if device.nodes:
        yield from graph_tables(device.nodes)
    if followed := _followed(run):
        yield logged_job.memory_table(followed)
    if moment:
        yield memory.sites_table(device, moment)
    if device.expected_state:
        yield model_state_table(device, device.expected_state)
