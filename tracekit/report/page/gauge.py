"""The first picture: one bar of what fills the GPU, with the limit that it is up against, or of what fills a step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tracekit.device import Device
from tracekit.memory.labelled import Moment
from tracekit.oom.accounting import FRAGMENTATION_SHARE, Account
from tracekit.report import limits
from tracekit.report.limits import Limit, Shortage, shortage_of
from tracekit.report.page.bars import ALLOCATED, Part, Piece, category_parts, stacked, step_parts_of
from tracekit.timing.step_time import Timing
from tracekit.units import format_bytes, format_ms

# These are the style sheet's fills.
CACHED, WANTED, BEYOND_THE_LIMIT = "var(--cached-fill)", "var(--wanted-fill)", "var(--alarm)"
ELSEWHERE_COLOURS = {
    limits.OUTSIDE_PYTORCH: "var(--outside)",
    limits.OTHER_PROCESSES: "var(--others)",
    limits.THE_REST: "var(--rule)",
    limits.OUT_OF_REACH: "var(--rule)",
}
# These are chosen by eye, and are shares of the picture's width.
_LIMIT_AT = 0.86  # That leaves room for a request to be seen beyond it.
_CLOSE_UP_BELOW = 0.05  # A shorter request is shown again, magnified.
_CLOSE_UP_WIDTH = 0.3  # So wide is it then, if there is room beyond the limit.
_SMALL_PEAK = 0.25  # A peak that is shorter than this is shown again too.
_IN_THE_LEGEND = 1 / 500


class Track(NamedTuple):
    """A bar whose pieces are measured in percent of the picture's width."""

    pieces: Sequence[Piece]
    label: str = ""
    has_limit: bool = True


class Gauge(NamedTuple):
    tracks: Sequence[Track]
    legend: Sequence[Part]
    figures: dict[str, str]  # These few sum the picture up.
    limit_label: str = ""
    limit_at: float = 100
    caption: str = ""


def at_failure(device: Device) -> Gauge | None:
    """Returns the failed request on top of all that was in use, or None if the input gives too few figures."""
    if not device.oom or not (shortage := shortage_of(device.oom.account)):
        return None
    account, limit = device.oom.account, shortage.limit
    held = _allocated_parts(device, device.oom.moment, account.allocated or 0)
    held.append(_sized("cached", account.cached or 0, CACHED))
    held += [_sized(name, size, ELSEWHERE_COLOURS[name]) for name, size in shortage.elsewhere.items()]
    wanted = _sized("wanted", shortage.wanted, WANTED)
    pieces = stacked([*held, wanted])
    legend = [*_worth_naming(held), wanted]
    figures, caption = {"wanted": format_bytes(shortage.request)}, " ".join(_remarks(account, shortage))
    reach = shortage.in_use + shortage.wanted
    if limit is None:
        return Gauge([Track(_scaled(pieces, 0, reach), has_limit=False)], legend, figures, caption=caption)
    if account.headroom is not None:
        figures["free"] = format_bytes(account.headroom)
    if shortage.missing and account.headroom is not None:
        figures["short by"] = format_bytes(shortage.wanted - account.headroom)
    if shortage.missing:
        start = max(limit.size, shortage.in_use)
        pieces.append(Piece(start, reach - start, BEYOND_THE_LIMIT, f"beyond the {limit.name}", "beyond"))
    end = max(limit.size / _LIMIT_AT, min(reach, limits.REQUEST_IN_VIEW * limit.size)) or reach
    tracks = [Track(_scaled(pieces, 0, end))]
    if shortage.wanted < _CLOSE_UP_BELOW * end:
        # The close-up has the limit in the same place, so that one line runs through both.
        span = max(shortage.wanted / _CLOSE_UP_WIDTH, shortage.missing / (1 - _LIMIT_AT))
        start_of_close_up = limit.size - span * limit.size / end
        tracks.append(Track(_scaled(pieces, start_of_close_up, span), f"The limit, magnified {end / span:,.0f} times"))
    if reach > end:
        caption += " The request runs on past the edge of the picture."
    return Gauge(tracks, legend, figures, limit.label, 100 * limit.size / end, caption.strip())


def _remarks(account: Account, shortage: Shortage) -> Iterator[str]:
    """Yields what the bar cannot show about why the request did not fit."""
    cached, limit = account.cached or 0, shortage.limit
    if cached >= min(account.request, FRAGMENTATION_SHARE * account.reserved) and cached:
        largest = "" if account.largest_hole is None else f": the largest is {format_bytes(account.largest_hole)}"
        yield f"No piece of the cache could serve the request{largest}."
    if shortage.wanted != shortage.request:
        yield f"To serve it, the allocator needs a new segment of {format_bytes(shortage.wanted)}."
    if limit is None and account.free is not None:
        yield f"The GPU had {format_bytes(account.free)} free. The input does not show what limit refused the request."
    elif limit is None:
        yield "The input does not say how much memory there was."
    elif limits.OUT_OF_REACH in shortage.elsewhere:
        yield "The input does not say how much was free, only that it was too little."
    elif not shortage.missing:
        yield "These figures leave just enough, but they are rounded, and the driver keeps a margin."
    elif limit.name == limits.MEMORY_CAP and account.capacity:
        yield f"The GPU has {format_bytes(account.capacity)}, but only what PyTorch reserves counts against the cap."


def at_peak(device: Device, peak: Moment) -> Gauge:
    """Returns the peak of a job that did not fail, within its GPU or its memory cap."""
    parts, figures = _allocated_parts(device, peak, peak.size), {"allocated": format_bytes(peak.size)}
    if device.peak_reserved:
        parts.append(_sized("cached, up to the most reserved", device.peak_reserved - peak.size, CACHED))
        figures["reserved"] = format_bytes(device.peak_reserved)
    limit = Limit(limits.CAPACITY, device.capacity) if device.capacity else None
    need = device.ranked_fixes.need if device.ranked_fixes else None
    # A plan is judged by what is left once the libraries have had their share.
    if device.facts.simulation and need and need.room:
        limit = Limit(limits.ROOM, need.room.least)
    elif device.is_gpu and device.facts.memory_cap:
        limit = Limit(limits.MEMORY_CAP, device.facts.memory_cap)
    elif limit:
        elsewhere = {limits.OUTSIDE_PYTORCH: device.facts.outside_torch, limits.OTHER_PROCESSES: device.held_by_others}
        parts += [_sized(name, size or 0, ELSEWHERE_COLOURS[name]) for name, size in elsewhere.items()]
    pieces, used = stacked(parts), sum(max(0, part.size) for part in parts) or 1
    if limit is None:
        return Gauge([Track(_scaled(pieces, 0, used), has_limit=False)], _worth_naming(parts), figures)
    end = max(limit.size, used)
    tracks = [Track(_scaled(pieces, 0, end))]
    if used < _SMALL_PEAK * end:
        tracks.append(Track(_scaled(pieces, 0, used), f"What is in use, magnified {end / used:,.0f} times", False))
    return Gauge(tracks, _worth_naming(parts), figures, limit.label, 100 * limit.size / end)


def of_step(time: Timing) -> Gauge:
    """Returns a step by its parts, with the GPU's idle time divided by cause."""
    parts = step_parts_of(time)
    track = Track(_scaled(stacked(parts), 0, time.step), has_limit=False)
    return Gauge([track], _worth_naming(parts), {"mean step": format_ms(time.step)})


def _allocated_parts(device: Device, moment: Moment, allocated: int) -> list[Part]:
    """Divides what is allocated by category. A log gives only the total."""
    if not (device.footprint or device.nodes):
        return [_sized("allocated", allocated, ALLOCATED)]
    return [*category_parts(moment.by_category), _sized("rounding", allocated - moment.size, "var(--rule)")]


def _sized(name: str, size: int, colour: str) -> Part:
    return Part(name, size, colour, format_bytes(size))


def _worth_naming(parts: Sequence[Part]) -> list[Part]:
    total = sum(part.size for part in parts)
    return [part for part in parts if part.size > _IN_THE_LEGEND * total]


def _scaled(pieces: Sequence[Piece], start: float, span: float) -> list[Piece]:
    """Returns what lies within `span` from `start`, in percent of that."""
    found = []
    for piece in pieces:
        left, right = max(0, piece.start - start), min(span, piece.start + piece.length - start)
        if left < right:
            found.append(
                piece._replace(start=round(100 * left / span, 3), length=round(100 * (right - left) / span, 3))
            )
    return found
