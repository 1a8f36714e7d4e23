"""The report on one run: the verdict, where the memory went, what to do, what will not help, and the details."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tracekit.device import Device, shown_devices
from tracekit.findings.finding import Finding
from tracekit.frameworks.deepspeed import config_keys
from tracekit.frameworks.deepspeed.config import DeepSpeedConfig
from tracekit.memory.footprint import Footprint
from tracekit.memory.labelled import Moment
from tracekit.oom.accounting import Account
from tracekit.prose import plural
from tracekit.report.blocks import LEAST_SHOWN, Advice, Block, Headline, Notes, Row, Screen, Table, advice_of, unit_for
from tracekit.report.screens import logged_job
from tracekit.report.screens.graph import graph_tables
from tracekit.report.screens.holders import holders_table
from tracekit.report.screens.model_state import model_state_table
from tracekit.report.screens.step_time import step_time_table, throughput_table
from tracekit.runs import caveats
from tracekit.runs.run import Run
from tracekit.units import MIB, format_bytes, scientific
from tracekit.vocabulary import categories, causes, step_parts
from tracekit.vocabulary.activities import OUTSIDE_TRAINING, WHEN

# One of these findings leads the report, with the table of categories under it.
_MAIN_CODES = ("out-of-memory", "peak-memory")
# The least share of the total for which a category, and a site, gets a row. These and the counts keep to a screen.
_MIN_SHARE = 0.001
_MIN_SITE_SHARE = 0.02
_DEVICES_SHOWN = 16
_CATEGORIES_BY_RANK = 4
_MODELS_SHOWN = 8
_SITES_SHOWN = 5
_NEARLY_ALL = 0.99
# torch's message rounds each of its figures, which can leave this much unaccounted for.
_MESSAGE_ROUNDING = 16 * MIB


def screen(run: Run) -> Screen:
    *shown, notes = blocks(run)
    assert isinstance(notes, Notes)
    cut = next((index + 1 for index, block in enumerate(shown) if isinstance(block, Advice)), len(shown))
    return Screen(shown[:cut], shown[cut:], notes.lines)


def blocks(run: Run) -> Iterator[Block]:
    main_device = run.devices[0]
    main_finding = next(
        (finding for finding in run.findings if finding.device is main_device and finding.code in _MAIN_CODES), None
    )
    devices = shown_devices(run.devices)
    several, moment = len(devices) > 1, main_device.oom.moment if main_device.oom else main_device.peak
    groups = _grouped_findings(run.findings, main_finding)
    urgent = [group for group in groups if group[0].claim.severity == "error" and not main_device.failed]
    for group in urgent:
        yield from _finding_blocks(group, several)
    timed = next((device for device in devices if device.steady_time), None)
    # A snapshot without a history says less than a trace's steps do, so its memory comes after them.
    memory_comes_last = bool(timed and main_device.lacks_history and not main_device.oom)
    memory: list[Block] = []
    if main_finding and moment:
        headline = Headline(
            main_finding.claim.title,
            main_finding.claim.severity,
            _evidence(main_finding, main_device.label() if several else None),
        )
        rows = list(_category_rows(main_device, moment))
        advice = advice_of(main_finding, "For room" if main_finding.claim.severity == "info" else "Do")
        memory = [headline, Table(rows), advice]
        if moment.holders:
            memory = [headline, holders_table(moment.holders), advice, Table(rows, title="By category")]
    if not memory_comes_last:
        yield from memory
    if main_device.oom and not main_device.footprint:
        yield logged_job.job_table(main_device)
    if main_device.footprint:
        yield from _activities_and_models(main_device.footprint)
    if several:
        yield _ranks_table(devices)
    if timed:
        table = step_time_table(timed, several)
        # A table without rows is not shown, and a step that nothing divides has only its title.
        yield table if table.rows else Headline(table.title, "info")
    if not main_device.failed:
        yield throughput_table(timed or main_device)
    if main_device.nodes:
        yield from graph_tables(main_device.nodes)
    for group in groups:
        if group not in urgent:
            yield from _finding_blocks(group, several)
    if memory_comes_last:
        yield from memory
    followed = next((device for device in devices if any(one.has_memory for one in device.series)), None)
    if followed and not followed.footprint:
        yield logged_job.memory_table(followed)
    if moment:
        yield _sites_table(main_device, moment)
    if main_device.expected_state:
        yield model_state_table(main_device, main_device.expected_state)
    if not (main_finding or timed or groups or followed):
        yield Headline("The input shows neither PyTorch's memory nor step time", "info")
    # The finding about missing history already says what its note would.
    yield Notes([str(note) for note in run.notes if note.kind != caveats.NO_HISTORY])


def _activities_and_models(footprint: Footprint) -> Iterator[Table]:
    """Yields the peak of each activity if the job does more than train, and the models if it has several."""
    if not footprint.activity_peaks.keys().isdisjoint(OUTSIDE_TRAINING) and len(footprint.activity_peaks) > 1:
        rows = [Row(WHEN[activity], (format_bytes(peak),)) for activity, peak in footprint.activity_peaks.items()]
        yield Table(rows, title="Peak of each activity")
    if len(footprint.models) > 1:
        rows = [Row(model.role.value, (format_bytes(model.size),), model.line or "") for model in footprint.models]
        yield Table(rows[-_MODELS_SHOWN:], title=f"Weights of {plural(len(rows), 'model')}")


def _evidence(finding: Finding, where: str | None) -> Sequence[str]:
    return [where, *finding.claim.evidence] if where else finding.claim.evidence


def _category_rows(device: Device, moment: Moment) -> Iterator[Row]:
    """Yields the bytes of each category and their total, and then what else was on the device."""
    if not moment.size:
        return
    unit, name = unit_for(moment.size)
    units = iter([name])  # Only the first row names the unit.

    def row(label: str, size: int, share: bool = False, remark: str = "", strong: bool = False) -> Row:
        cells = f"{size / unit:.2f} {next(units, ''):<{len(name)}}", f"{size / moment.size:.1%}" if share else ""
        return Row(label, cells, remark, strong)

    shown = {category: size for category, size in moment.by_category.items() if size >= _MIN_SHARE * moment.size}
    for category, size in shown.items():
        yield row(category, size, True, _category_remark(device, moment, category))
    if (rest := moment.size - sum(shown.values())) >= LEAST_SHOWN * unit:
        yield row("everything else", rest, True)
    rounding = device.oom.account.rounding if device.oom else 0
    if rounding >= LEAST_SHOWN * unit:
        yield row("rounding", rounding, remark="the allocator's blocks are larger than the tensors")
    yield row("allocated", moment.size + rounding, strong=True)
    if device.oom:
        yield from (
            row(label, size, remark=remark) for label, size, remark in _rest_of_device_rows(device, device.oom.account)
        )
    elif device.peak_reserved is not None:
        yield row("reserved", device.peak_reserved, remark="at its highest")


def _category_remark(device: Device, moment: Moment, category: str) -> str:
    remarks, buckets, size = [], device.buckets, moment.by_category[category]
    if category == categories.ACTIVATION and moment.bytes_per_layer:
        remarks.append(f"{format_bytes(moment.bytes_per_layer)} per layer")
    if category == categories.COMM_BUFFER and buckets and size >= _NEARLY_ALL * buckets.size / buckets.count:
        return str(buckets)
    if category == categories.PARAMETER_GATHERED and device.facts.zero_stage == 3:
        remarks.append(_what_keeps_weights_gathered(device.facts.config))
    if inferred := moment.inferred.get(category, 0):
        remarks.append("inferred" if inferred >= _NEARLY_ALL * size else f"{format_bytes(inferred)} inferred")
    return ", ".join(remarks)


def _what_keeps_weights_gathered(config: DeepSpeedConfig | None) -> str:
    reuse = config.count(config_keys.MAX_REUSE) if config else None
    if reuse is None:
        return "kept by stage3_max_reuse_distance"
    if reuse == 0:
        return "in use, or fetched ahead by stage3_prefetch_bucket_size"
    return f"kept by stage3_max_reuse_distance = {scientific(reuse)} elements"


def _rest_of_device_rows(device: Device, account: Account) -> Iterator[tuple[str, int, str]]:
    """Yields the label, bytes and remark of each row that leads from the allocated bytes to the device's capacity."""
    if account.cached is not None:
        remarks = [f"largest hole {format_bytes(account.largest_hole)}"] if account.largest_hole is not None else []
        remarks += [f"{format_bytes(account.private_idle)} in private pools"] if account.private_idle else []
        yield "+ cached", account.cached, ", ".join(remarks)
    if account.outside_torch is not None:
        is_cuda = device.facts.accelerator in (None, "cuda")
        yield "+ outside PyTorch", account.outside_torch, "CUDA context, NCCL and other libraries" if is_cuda else ""
    if account.other_processes:
        yield "+ other processes", account.other_processes, ", ".join(f"pid {pid}" for pid in account.other_pids[:8])
    if account.free is not None:
        why_unused = "beyond the memory cap" if account.cap else "yet refused"
        yield "+ free", account.free, why_unused if account.capped else ""
    if account.capacity is not None:
        rest = account.unaccounted or 0
        if account.outside_torch is None:
            yield "+ the rest", rest, "free, or outside PyTorch" if account.free is None else "outside PyTorch"
        elif rest > _MESSAGE_ROUNDING:
            yield "+ the rest", rest, "held by the driver"
        yield "= device", account.capacity, ""


def account_figures(account: Account) -> dict[str, int]:
    """Returns how the GPU's memory was divided at a failure, for a chart. Figures that are not known are left out."""
    sizes = {
        "allocated": account.allocated,
        "cached": account.cached,
        "outside PyTorch": account.outside_torch,
        "other processes": account.other_processes or None,
        "free, beyond the cap" if account.capped else "free": account.free,
    }
    return {name: size for name, size in sizes.items() if size is not None}


def _grouped_findings(findings: Sequence[Finding], main_finding: Finding | None) -> list[list[Finding]]:
    """Groups the findings by code, and failures by cause too, and leaves out the group of the main finding.

    The ranks of a job mostly have the same findings, and a group is shown once.
    """
    groups: dict[tuple[str, str | None], list[Finding]] = {}
    for finding in findings:
        oom = finding.device.oom
        said_by_verdict = finding.code == "oversized-comm-buffers" and oom and oom.cause == causes.COMM_BUFFERS
        if finding.code != "peak-memory" and not said_by_verdict:
            cause = oom.cause if oom and finding.code in _MAIN_CODES else None
            groups.setdefault((finding.code, cause), []).append(finding)
    return [group for group in groups.values() if main_finding not in group]


def _finding_blocks(group: list[Finding], name_device: bool) -> Iterator[Block]:
    """Yields the headline and the advice of a group's first finding."""
    first = group[0]
    where = first.device.label() + (f" and {plural(len(group) - 1, 'other device')}" if len(group) > 1 else "")
    yield Headline(
        first.claim.title, first.claim.severity, _evidence(first, where if name_device else None), first.code
    )
    yield advice_of(first)


def _ranks_table(devices: Sequence[Device]) -> Table:
    shown = sorted(devices[:_DEVICES_SHOWN], key=lambda device: (device.rank or 0, device.name))
    peaks = [device.peak for device in shown if device.peak]
    unit, name = unit_for(max((peak.size for peak in peaks), default=0))
    largest = {category: max(peak.of(category) for peak in peaks) for one in peaks for category in one.by_category}
    category_names = sorted(largest, key=lambda category: -largest[category])[:_CATEGORIES_BY_RANK]
    columns = ["peak", *category_names, "rest"] if peaks else []
    timed = any(device.steady_time for device in shown)
    rows = []
    for device in shown:
        peak, time = device.peak, device.steady_time
        sizes = [peak.size, *map(peak.of, category_names), peak.size - peak.of(*category_names)] if peak else []
        cells = [f"{size / unit:.2f}" for size in sizes] or ["-"] * len(columns)
        if timed:
            cells += [f"{time.step:.1f}", f"{time.of(step_parts.COMMUNICATION):.1f}"] if time else ["-", "-"]
        rows.append(Row(device.label(), cells, f"out of memory: {device.oom.cause}" if device.oom else ""))
    if len(devices) > len(shown):
        rows.append(Row(f"and {len(devices) - len(shown):,} more", (), "export --table ranks lists them all"))
    header = [*columns, "step ms", "waiting"] if timed else columns
    return Table(rows, header, f"By rank, in {name}" if peaks else "By rank")


def _sites_table(device: Device, moment: Moment) -> Table:
    instant = "the dump" if device.lacks_history else "the peak"
    # Where nothing has a site, the rows would only repeat the categories.
    sites = [*moment.sites, *moment.siteless] if moment.sites else []
    largest = sorted(sites, key=lambda site: -site.size)[:_SITES_SHOWN]
    rows = [
        Row(site.category, (format_bytes(site.size), plural(site.blocks, "block")), site.place)
        for site in largest
        if site.size >= _MIN_SITE_SHARE * moment.size
    ]
    return Table(rows, title=f"Largest allocation sites at {'the failure' if device.oom else instant}")
