"""The tables of one device's memory: by category, by activity, by model and by allocation site."""

from __future__ import annotations

from collections.abc import Iterator

from tracekit.device import Device
from tracekit.frameworks.deepspeed import config_keys
from tracekit.frameworks.deepspeed.config import DeepSpeedConfig
from tracekit.memory.footprint import Footprint
from tracekit.memory.labelled import Moment
from tracekit.oom.accounting import Account
from tracekit.prose import plural
from tracekit.report.blocks import (
    LEAST_SHOWN,
    Row,
    Table,
    category_row,
    unit_for,
)
from tracekit.units import MIB, format_bytes, scientific
from tracekit.vocabulary import categories
from tracekit.vocabulary.activities import OUTSIDE_TRAINING, WHEN

# The least share of the total for which a category, and a site, gets a row. These and the counts are chosen by eye.
_MIN_SHARE = 0.005
_MIN_SITE_SHARE = 0.02
_MODELS_SHOWN = 8
_SITES_SHOWN = 5
_NEARLY_ALL = 0.99
# torch's message rounds each of its figures, which can leave this much unaccounted for.
_MESSAGE_ROUNDING = 16 * MIB


def categories_table(device: Device, moment: Moment, title: str = "") -> Table:
    rows = list(_category_rows(device, moment))
    # One total says no more than the headline does.
    return Table(rows if len(rows) > 1 else [], title=title)


def activities_and_models(footprint: Footprint) -> Iterator[Table]:
    """Yields the peak of each activity if the job does more than train, and the models if it has several."""
    if not footprint.activity_peaks.keys().isdisjoint(OUTSIDE_TRAINING) and len(footprint.activity_peaks) > 1:
        rows = [Row(WHEN[activity], (format_bytes(peak),)) for activity, peak in footprint.activity_peaks.items()]
        yield Table(rows, title="Peak of each activity")
    if len(footprint.models) > 1:
        rows = [Row(model.role.value, (format_bytes(model.size),), model.line or "") for model in footprint.models]
        yield Table(rows[-_MODELS_SHOWN:], title=f"Weights of {plural(len(rows), 'model')}")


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
    if moment.by_category.keys() != {categories.UNKNOWN}:  # A log gives only the total.
        for category, size in shown.items():
            yield category_row(category, row(category, size, True).cells, _category_remark(device, moment, category))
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
        yield row("reserved", device.peak_reserved, remark="the most that PyTorch held, with its cache")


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
        remarks = (
            [f"unused, in pieces of up to {format_bytes(account.largest_hole)}"]
            if account.largest_hole is not None
            else []
        )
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


def sites_table(device: Device, moment: Moment) -> Table:
    instant = "the dump" if device.lacks_history else "the peak"
    # Where nothing has a site, the rows would only repeat the categories.
    sites = [*moment.sites, *moment.siteless] if moment.sites else []
    largest = sorted(sites, key=lambda site: -site.size)[:_SITES_SHOWN]
    rows = [
        category_row(site.category, (format_bytes(site.size), plural(site.blocks, "block")), site.place)
        for site in largest
        if site.size >= _MIN_SITE_SHARE * moment.size
    ]
    return Table(rows, title=f"Largest allocation sites at {'the failure' if device.oom else instant}")
