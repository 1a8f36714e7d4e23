"""Byte counts as people write and read them."""

from __future__ import annotations

import re
from collections.abc import Sequence

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

_UNITS = {
    "": 1,
    "b": 1,
    "bytes": 1,
    "kib": KIB,
    "mib": MIB,
    "gib": GIB,
    "kb": 10**3,
    "mb": 10**6,
    "gb": 10**9,
}


def format_bytes(size: float) -> str:
    if abs(size) >= GIB:
        return f"{size / GIB:.2f} GiB"
    if abs(size) >= 10 * MIB:
        return f"{size / MIB:.0f} MiB"
    if abs(size) >= MIB:
        return f"{size / MIB:.1f} MiB"
    if abs(size) >= KIB:
        return f"{size / KIB:.0f} KiB"
    return f"{size:.0f} B"


def parse_bytes(text: str) -> int:
    """The bytes in a size such as "1.5 GiB". Raises ValueError for anything else."""
    match = re.fullmatch(r"\s*(\d{1,24}(?:\.\d+)?)\s*([a-z]*)\s*", text.lower())
    if not match or match[2] not in _UNITS:
        raise ValueError(f"{text!r} is not a size such as 512, 20MiB or 1.5GiB")
    return round(float(match[1]) * _UNITS[match[2]])


def plural(count: int, noun: str) -> str:
    ending = "" if count == 1 else "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{ending}"


def listed(names: Sequence[str], most: int = 4) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def scientific(count: int) -> str:
    """As DeepSpeed configs spell element counts: 5e8."""
    mantissa, exponent = f"{count:.2e}".split("e")
    short = f"{mantissa.rstrip('0').rstrip('.')}e{int(exponent)}"
    return short if count >= 100_000 and float(short) == count else str(count)


def format_ms(length: float) -> str:
    return f"{length:,.0f} ms" if abs(length) >= 20 else f"{length:.1f} ms" if abs(length) >= 1 else f"{length:.2f} ms"


def signed(text: str) -> str:
    return text if text.startswith("-") else f"+{text}"
