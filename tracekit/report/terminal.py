"""The report for a terminal: verdict, account, what to do, what not to bother with."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence

import click

from tracekit import advice
from tracekit import categories as cat
from tracekit.device import Device
from tracekit.memory import Moment
from tracekit.oom.account import Account
from tracekit.report.text import printable
from tracekit.rules.findings.finding import Claim, Raised
from tracekit.run import Run
from tracekit.units import GIB, KIB, MIB, format_bytes, plural

_COLOURS = {"error": "red", "warning": "yellow", "info": "cyan"}
_ACCOUNTED = ("out-of-memory", "peak-memory")
_WIDTH = 110
_MIN_SHARE = 0.001
_MIN_SITE_SHARE = 0.02
_DEVICES_SHOWN = 16


def render(run: Run, colour: bool = False) -> str:
    lead = run.devices[0]
    own = [finding for finding in run.findings if finding.device is lead]
    main = next((finding for finding in own if finding.code in _ACCOUNTED), None)
    # Beside a GPU, the host's few tensors are not worth a line.
    floor = _MIN_SITE_SHARE * lead.peak.size if lead.peak else 0
    devices = [d for d in run.devices if d.name != "cpu" or d.oom or (d.peak and d.peak.size >= floor)]
    blocks = list(_main(lead, main.claim, len(devices) > 1)) if main else []
    blocks += [_brief(group, len(devices) > 1) for group in _grouped(run.findings, main)]
    if len(devices) > 1:
        blocks.append(_devices(devices))
    # The finding about missing history already says what its note would.
    notes = [note for note in run.notes if not note.startswith("Allocations were not recorded")]
    if notes:
        blocks.append([click.style(line, dim=True) for line in _labelled("Note", notes, "")])
    text = "\n\n".join("\n".join(line.rstrip() for line in block) for block in blocks if block)
    return (text if colour else click.unstyle(text)) or "The capture shows no memory in use."


def _main(device: Device, claim: Claim, name_device: bool) -> Iterator[list[str]]:
    moment = device.oom.moment if device.oom else device.peak
    assert moment is not None
    evidence = [*([device.label()] if name_device else []), *claim.evidence]
    yield [_title(claim), *(f"  {printable(line)}" for line in evidence)]
    yield list(_account(device, moment))
    yield _remedies(claim)
    sites = [holder for holder in moment.holders if holder.size >= _MIN_SITE_SHARE * moment.size]
    rows = [
        f"  {format_bytes(h.size):>10}  {h.category:<19} {plural(h.blocks, 'block'):>12}  {printable(h.site)}"
        for h in sites
    ]
    yield [click.style("Largest allocation sites", bold=True), *rows] if rows else []


def _title(claim: Claim) -> str:
    return click.style(printable(claim.title), fg=_COLOURS[claim.severity], bold=True)


def _account(device: Device, moment: Moment) -> Iterator[str]:
    if not moment.size:
        return
    unit, name = next(pair for pair in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB"), (1, "B")) if moment.size >= pair[0])
    width = max(19, *map(len, moment.by_category))
    units = iter([name])

    def row(label: str, size: int, share: bool = False, remark: str = "") -> str:
        percent = f"{size / moment.size:.1%}" if share else ""
        return f"  {label:<{width}} {size / unit:>8.2f} {next(units, ''):<3} {percent:>6}   {remark}"

    shown = {category: size for category, size in moment.by_category.items() if size >= _MIN_SHARE * moment.size}
    for category, size in shown.items():
        yield row(category, size, True, _remark(device, moment, category))
    if (rest := moment.size - sum(shown.values())) >= 0.005 * unit:
        yield row("everything else", rest, True)
    yield click.style(row("allocated", moment.size).rstrip(), bold=True)
    if device.oom:
        yield from (row(label, size, remark=remark) for label, size, remark in _device_rows(device.oom.account))
    elif device.peak_reserved is not None:
        yield row("reserved", device.peak_reserved, remark="at its highest")


def _remark(device: Device, moment: Moment, category: str) -> str:
    remarks = []
    if category == cat.ACTIVATION and moment.bytes_per_layer:
        remarks.append(f"{format_bytes(moment.bytes_per_layer)} per layer")
    if category == cat.COMM_BUFFER and (setting := advice.bucket_setting(device.settings, moment)):
        remarks.append(setting)
    if inferred := moment.inferred.get(category, 0):
        remarks.append(
            "inferred" if inferred >= 0.99 * moment.by_category[category] else f"{format_bytes(inferred)} inferred"
        )
    return ", ".join(remarks)


def _device_rows(account: Account) -> Iterator[tuple[str, int, str]]:
    if account.cached is not None:
        remarks = [f"largest hole {format_bytes(account.largest_hole)}"] if account.largest_hole is not None else []
        remarks += [f"{format_bytes(account.private_idle)} in private pools"] if account.private_idle else []
        yield "+ cached", account.cached, ", ".join(remarks)
    if account.outside_torch is not None:
        yield "+ outside PyTorch", account.outside_torch, "CUDA context, NCCL and other libraries"
    if account.other_processes:
        yield (
            "+ other processes",
            account.other_processes,
            ", ".join(f"pid {pid}" for pid in account.other_pids[:8]),
        )
    if account.free is not None:
        yield "+ free", account.free, "beyond the memory cap" * account.capped
    if account.capacity is not None:
        rest = account.unaccounted or 0
        if account.outside_torch is None:
            yield (
                "+ the rest",
                rest,
                "free, or outside PyTorch" if account.free is None else "outside PyTorch",
            )
        elif rest > 16 * MIB:  # less is the rounding in torch's message
            yield "+ the rest", rest, "held by the driver"
        yield "= device", account.capacity, ""


def _remedies(claim: Claim) -> list[str]:
    lead = "For room" if claim.severity == "info" else "Do"
    return [
        *(click.style(line, fg="green") for line in _labelled(lead, claim.fixes[:1])),
        *_labelled("Or", claim.fixes[1:]),
        *_labelled("Won't help", ["; ".join(claim.wont_help)] if claim.wont_help else []),
    ]


def _labelled(label: str, texts: Sequence[str], indent: str = "  ") -> Iterator[str]:
    margin = f"{indent}{label:<11}  " if indent else f"{label}: "
    for text in texts:
        yield from textwrap.wrap(
            printable(text),
            _WIDTH,
            initial_indent=margin,
            subsequent_indent=" " * len(margin),
            break_on_hyphens=False,
            break_long_words=False,
        )


def _grouped(findings: Sequence[Raised], main: Raised | None) -> list[list[Raised]]:
    """Ranks of one job mostly share their troubles, so each kind is told once."""
    groups: dict[tuple[str, str | None], list[Raised]] = {}
    for finding in findings:
        if finding.claim.severity != "info":
            cause = finding.device.oom.cause if finding.device.oom and finding.code in _ACCOUNTED else None
            groups.setdefault((finding.code, cause), []).append(finding)
    return [group for group in groups.values() if main not in group]


def _brief(group: list[Raised], name_device: bool) -> list[str]:
    first = group[0]
    where = first.device.label() + (f" and {plural(len(group) - 1, 'other device')}" if len(group) > 1 else "")
    evidence = [*([where] if name_device else []), *first.claim.evidence]
    return [
        f"{_title(first.claim)}  [{first.code}]",
        *(f"  {printable(line)}" for line in evidence),
        *_remedies(first.claim),
    ]


def _devices(devices: Sequence[Device]) -> list[str]:
    lines = [click.style("Peak by device", bold=True)]
    for device in devices[:_DEVICES_SHOWN]:
        peak = format_bytes(device.peak.size) if device.peak else "-"
        outcome = f"out of memory: {device.oom.cause}" if device.oom else ""
        lines.append(f"  {device.label():<19} {peak:>12}   {outcome}")
    if len(devices) > _DEVICES_SHOWN:
        lines.append(f"  and {len(devices) - _DEVICES_SHOWN:,} more, which --json lists")
    return lines
