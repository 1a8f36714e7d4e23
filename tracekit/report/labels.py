"""Names and sentences as pages and plots show them, which is with more than a terminal's characters."""

from __future__ import annotations

from tracekit.changes.deltas import MemoryChange
from tracekit.privacy import shareable
from tracekit.vocabulary import step_parts

_TIMERS = {"fwd": "forward pass", "bwd": "backward pass", "step": "optimizer"}


def part_in_words(part: str) -> str:
    """Returns a part of a step in words. A DeepSpeed log divides a step by its timers instead."""
    return _TIMERS.get(part) or step_parts.in_words(part)


def side_names(change: MemoryChange) -> list[str]:
    """Names the two sides of a diff, with whatever makes a side's peak other than a measured and finished one."""
    names = []
    for side, device in (("A", change.a), ("B", change.b)):
        remarks = {"out of memory": device.failed, "simulated": device.facts.simulation}
        names.append(", ".join([side, *(remark for remark, holds in remarks.items() if holds)]))
    return names


def with_arrows(text: str) -> str:
    return text.replace(" -> ", " → ").replace(" <- ", " ← ")


def shown(text: str) -> str:
    """Returns a capture's text, such as an allocation site, as it may stand on a page that is passed around."""
    return with_arrows(shareable(text))


def plain(sentence: str) -> str:
    """Returns a sentence for a place that cannot set code apart, such as a title."""
    return with_arrows(sentence).replace("`", "")
