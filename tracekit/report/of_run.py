"""The report on one run: verdict, account, what to do, what not to bother with, and then the details."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tracekit import categories as cat
from tracekit import sizing
from tracekit.device import Device
from tracekit.expected import Expectation
from tracekit.memory import Moment
from tracekit.oom import cause as k
from tracekit.oom.account import Account
from tracekit.ranks import shown_devices
from tracekit.report.layout import Block, Headline, Notes, Row, Table, advice_of, ms_places, unit_for
from tracekit.rules.findings import wording
from tracekit.rules.findings.finding import Raised
from tracekit.run import Run
from tracekit.timing import model as m
from tracekit.units import MIB, format_bytes, format_ms, plural

_ACCOUNTED = ("out-of-memory", "peak-memory")
_MIN_SHARE = 0.001
_MIN_SITE_SHARE = 0.02
_DEVICES_SHOWN = 16


def blocks(run: Run) -> Iterator[Block]:
    lead = run.devices[0]
    main = next((finding for finding in run.findings if finding.device is lead and finding.code in _ACCOUNTED), None)
    devices = shown_devices(run.devices)
    several, moment = len(devices) > 1, lead.oom.moment if lead.oom else lead.peak
    groups = _grouped(run.findings, main)
    urgent = [group for group in groups if group[0].claim.severity == "error" and not lead.failed]
    for group in urgent:
        yield from _brief(group, several)
    timed = next((device for device in devices if device.steady_time), None)
    # A dump without a history says less than a trace's steps do.
    dump_is_last = bool(timed and lead.missing_history and not lead.oom)
    memory: list[Block] = []
    if main and moment:
        memory = [
            Headline(main.claim.title, main.claim.severity, [*[lead.label()] * several, *main.claim.evidence]),
            Table(list(_account(lead, moment))),
            advice_of(main.claim, "For room" if main.claim.severity == "info" else "Do"),
        ]
    yield from () if dump_is_last else memory
    if several:
        yield _devices(devices)
    if timed:
        yield _time(timed, several)
    for group in groups:
        yield from _brief(group, several) if group not in urgent else ()
    yield from memory if dump_is_last else ()
    if moment:
        yield _sites(moment)
    if lead.expectation:
        yield from _model_state(lead, lead.expectation)
    if not (main or timed or groups):
        yield Headline("The input shows neither PyTorch's memory nor step time", "info")
    # The finding about missing history already says what its note would.
    yield Notes([note for note in run.notes if not note.startswith("Allocations were not recorded")])


def _account(device: Device, moment: Moment) -> Iterator[Row]:
    if not moment.size:
        return
    unit, name = unit_for(moment.size)
    units = iter([name])

    def row(label: str, size: int, share: bool = False, remark: str = "", strong: bool = False) -> Row:
        cells = f"{size / unit:.2f} {next(units, ''):<{len(name)}}", f"{size / moment.size:.1%}" if share else ""
        return Row(label, cells, remark, strong)

    shown = {category: size for category, size in moment.by_category.items() if size >= _MIN_SHARE * moment.size}
    for category, size in shown.items():
        yield row(category, size, True, _remark(device, moment, category))
    if (rest := moment.size - sum(shown.values())) >= 0.005 * unit:
        yield row("everything else", rest, True)
    yield row("allocated", moment.size, strong=True)
    if device.oom:
        yield from (row(label, size, remark=remark) for label, size, remark in _device_rows(device.oom.account))
    elif device.peak_reserved is not None:
        yield row("reserved", device.peak_reserved, remark="at its highest")


def _remark(device: Device, moment: Moment, category: str) -> str:
    remarks, buckets, size = [], device.buckets, moment.by_category[category]
    if category == cat.ACTIVATION and moment.bytes_per_layer:
        remarks.append(f"{format_bytes(moment.bytes_per_layer)} per layer")
    if category == cat.COMM_BUFFER and buckets and size >= 0.99 * buckets.size / buckets.count:
        return str(buckets)
    if category == cat.PARAMETER_GATHERED and device.settings.zero_stage == 3:
        remarks.append(wording.gathering_limits(device.settings))
    if inferred := moment.inferred.get(category, 0):
        remarks.append("inferred" if inferred >= 0.99 * size else f"{format_bytes(inferred)} inferred")
    return ", ".join(remarks)


def _device_rows(account: Account) -> Iterator[tuple[str, int, str]]:
    if account.cached is not None:
        remarks = [f"largest hole {format_bytes(account.largest_hole)}"] if account.largest_hole is not None else []
        remarks += [f"{format_bytes(account.private_idle)} in private pools"] if account.private_idle else []
        yield "+ cached", account.cached, ", ".join(remarks)
    if account.outside_torch is not None:
        yield "+ outside PyTorch", account.outside_torch, "CUDA context, NCCL and other libraries"
    if account.other_processes:
        yield "+ other processes", account.other_processes, ", ".join(f"pid {pid}" for pid in account.other_pids[:8])
    if account.free is not None:
        yield "+ free", account.free, ("beyond the memory cap" if account.cap else "yet refused") * account.capped
    if account.capacity is not None:
        rest = account.unaccounted or 0
        if account.outside_torch is None:
            yield "+ the rest", rest, "free, or outside PyTorch" if account.free is None else "outside PyTorch"
        elif rest > 16 * MIB:  # less is the rounding in torch's message
            yield "+ the rest", rest, "held by the driver"
        yield "= device", account.capacity, ""


def _time(device: Device, name_device: bool) -> Table:
    time = device.steady_time
    assert time
    rows, places, units = [], ms_places(time.step), iter(["ms"])
    for part, length in sorted(time.by_part.items(), key=lambda entry: -entry[1]):
        if length > 0.005 * time.step or time.moved(part).busy > 0.02 * time.step:
            remark = _traffic(time, part) or wording.lengths(time.operators_of(part), 2)
            rows.append(Row(part, (f"{length:.{places}f} {next(units, '  ')}", f"{length / time.step:.1%}"), remark))
    for reason in dict.fromkeys(step.reason for step in time.left_out):
        lengths = [step.length for step in time.left_out if step.reason == reason]
        rows.append(Row("left out", (), f"{plural(len(lengths), 'step')} of up to {format_ms(max(lengths))}: {reason}"))
    spread = f", from {min(time.totals):,.{places}f} to {max(time.totals):,.{places}f}" * (len(time.steps) > 1)
    title = f"Step time {format_ms(time.step)} ({plural(len(time.steps), 'step')}{spread})"
    title = f"The graph's {plural(len(device.nodes), 'node')} take {format_ms(time.step)}" if device.nodes else title
    return Table(rows, title=title + f" on {device.label()}" * name_device)


def _traffic(time: m.Timing, part: str) -> str:
    traffic = time.moved(part)
    if not traffic.count:
        return ""
    overlapped = traffic.busy - traffic.exposed
    hidden = f"{format_ms(overlapped)} more overlaps other work" if overlapped > traffic.busy / 200 else "no overlap"
    if part == m.COMMUNICATION:
        return hidden
    pinned, pageable = (time.moved(part, pinned=one).size / (traffic.size or 1) for one in (True, False))
    memory = "pinned" if pinned > 0.95 else f"{pageable:.0%} pageable" if pageable else "pinning unknown"
    return f"{wording.volume(traffic)} at {wording.rate(traffic)}, {memory}; {hidden}"


def _grouped(findings: Sequence[Raised], main: Raised | None) -> list[list[Raised]]:
    """Ranks of one job mostly share their troubles, so each kind is told once."""
    groups: dict[tuple[str, str | None], list[Raised]] = {}
    for finding in findings:
        oom = finding.device.oom
        said_by_verdict = finding.code == "oversized-comm-buffers" and oom and oom.cause == k.COMM_BUFFERS
        if finding.code != "peak-memory" and not said_by_verdict:
            groups.setdefault((finding.code, oom.cause if oom and finding.code in _ACCOUNTED else None), []).append(
                finding
            )
    return [group for group in groups.values() if main not in group]


def _brief(group: list[Raised], name_device: bool) -> Iterator[Block]:
    first = group[0]
    where = first.device.label() + (f" and {plural(len(group) - 1, 'other device')}" if len(group) > 1 else "")
    yield Headline(first.claim.title, first.claim.severity, [*[where] * name_device, *first.claim.evidence], first.code)
    yield advice_of(first.claim)


def _devices(devices: Sequence[Device]) -> Table:
    shown = sorted(devices[:_DEVICES_SHOWN], key=lambda device: (device.rank or 0, device.name))
    peaks = [device.peak for device in shown if device.peak]
    unit, name = unit_for(max((peak.size for peak in peaks), default=0))
    largest = {category: max(peak.of(category) for peak in peaks) for one in peaks for category in one.by_category}
    categories = sorted(largest, key=lambda category: -largest[category])[:4]
    columns = ["peak", *categories, "rest"] if peaks else []
    timed = any(device.steady_time for device in shown)
    rows = []
    for device in shown:
        peak, time = device.peak, device.steady_time
        sizes = [peak.size, *map(peak.of, categories), peak.size - peak.of(*categories)] if peak else []
        cells = [f"{size / unit:.2f}" for size in sizes] or ["-"] * len(columns)
        cells += [f"{time.step:.1f}", f"{time.of(m.COMMUNICATION):.1f}"] if time else ["-", "-"] * timed
        rows.append(Row(device.label(), cells, f"out of memory: {device.oom.cause}" if device.oom else ""))
    if len(devices) > len(shown):
        rows.append(Row(f"and {len(devices) - len(shown):,} more", (), "export --table ranks lists them all"))
    return Table(rows, [*columns, *["step ms", "waiting"] * timed], f"By rank, in {name}" if peaks else "By rank")


def _sites(moment: Moment) -> Table:
    holders = [holder for holder in moment.holders if holder.size >= _MIN_SITE_SHARE * moment.size]
    rows = [Row(h.category, (format_bytes(h.size), plural(h.blocks, "block")), h.site) for h in holders]
    return Table(rows, title="Largest allocation sites")


def _model_state(device: Device, found: Expectation) -> Iterator[Block]:
    plan, gpu, host = found.plan, sizing.on_gpu(found.plan), sizing.on_host(found.plan)
    inferred = sum(device.peak.inferred.get(category, 0) for category in gpu) if device.peak else 0
    seen = "inferred" if inferred > sum(found.measured.values()) / 2 else "measured"
    columns = {"expected": gpu, seen: found.measured, "on the host": host if any(host.values()) else {}}
    columns = {name: sizes for name, sizes in columns.items() if sizes}
    rows = []
    for category in cat.MODEL_STATE:
        to_come = bool(found.measured) and gpu[category] and not found.measured[category]
        cells = [format_bytes(sizes[category]) if sizes[category] else "-" for sizes in columns.values()]
        whole = (
            category == cat.GRADIENT and plan.stage == 2 and found.measured.get(category, 0) > 1.1 * gpu[category] > 0
        )
        remark = "not in the capture" if to_come else "a shard keeps the tensors it is cut from" if whole else ""
        rows.append(Row(category, cells, remark))
    rows.append(Row("model state", [format_bytes(sum(sizes.values())) for sizes in columns.values()], strong=True))
    if any(host.values()):
        blank, most = [""] * (len(columns) - 1), sizing.host_range(plan)[1]
        rows.append(Row("host, up to", [*blank, format_bytes(most)], "estimated; reached in the first optimizer step"))
        for label, size, remark in (
            ("host, one rank", device.job.host_resident, "measured; the process's highest resident memory"),
            ("host in use", device.job.host_used, "measured, by the whole machine"),
        ):
            rows += [Row(label, [*blank, format_bytes(size)], remark)] if size else []
    if found.deepspeeds_estimate is not None:
        left_out = {
            name: size for name, size in (device.peak.by_category if device.peak else {}).items() if name not in gpu
        }
        left_out = ({"frozen weights": frozen} if (frozen := plan.frozen_share) else {}) | left_out
        omitted = ", ".join(f"{name} {format_bytes(size)}" for name, size in list(left_out.items())[:3])
        remark = f"leaves out {omitted or 'activations, buckets and workspaces'}"
        rows.append(Row("DeepSpeed estimates", [format_bytes(found.deepspeeds_estimate)], remark))
        if device.peak and found.measured:
            rows.append(Row("peak", ["", format_bytes(device.peak.size)]))
    title = (
        f"Model state per rank: {plan.parameters / 1e6:,.1f}M {'trained ' * bool(plan.frozen_bytes)}parameters, "
        f"ZeRO-{plan.stage}, {plural(plan.world_size, 'rank')}"
    )
    yield Table(rows, list(columns), title + f" (assuming {' and '.join(found.assumptions)})" * bool(found.assumptions))
