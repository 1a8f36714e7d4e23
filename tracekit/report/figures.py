"""Figures that both the plots and the page show, named and worded once."""

from __future__ import annotations

from collections.abc import Callable

from tracekit.oom.accounting import Account
from tracekit.report.blocks import ms_places


def account_figures(account: Account) -> dict[str, int]:
    """Returns who held the device at a failure, as far as that is known."""
    sizes = {
        "allocated": account.allocated,
        "cached": account.cached,
        "outside PyTorch": account.outside_torch,
        "other processes": account.other_processes or None,
        "free, beyond the cap" if account.capped else "free": account.free,
    }
    return {name: size for name, size in sizes.items() if size is not None}


def time_wording(step: float) -> Callable[[float], str]:
    """Returns a function that words a part of a step with the digits that the report's tables give it."""
    return lambda length: f"{length:,.{ms_places(step)}f} ms"
