"""The verdict on an out-of-memory error, from a capture, a log, or both."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import polars as pl

from tracekit import capture as c
from tracekit import categories as cat
from tracekit import steps as s
from tracekit.growth import Growth, find_growth
from tracekit.logged import OomMessage
from tracekit.memory import Memory, Moment
from tracekit.oom.account import Account, account_at, describes, with_message
from tracekit.oom.cause import LARGE_ALLOCATION, Composition, compose, judge


@dataclass(frozen=True)
class Verdict:
    cause: str
    account: Account
    moment: Moment
    composition: Composition | None = None
    growth: Growth | None = None
    message: OomMessage | None = None
    failures: int = 1
    survived: bool = False  # the program caught the error and trained on


def verdict_from_capture(memory: Memory, messages: Sequence[OomMessage]) -> Verdict | None:
    """On the last failed request in the history."""
    failures = memory.lifetimes.events.filter(pl.col("action") == c.OOM)["position"]
    if failures.is_empty():
        return None
    instant = failures[-1]
    account, moment = account_at(memory, instant), memory.moment(instant)
    message = next((message for message in reversed(messages) if describes(message, account)), None)
    if message:
        account = with_message(account, message)
        # A traceback has the line that ran, where a trace has only the line at which its function starts.
        moment = replace(moment, site=_site(message) or moment.site)
    composition, growth = compose(memory, instant), find_growth(memory, instant)
    return Verdict(
        cause=judge(account, composition, growth, _survived_level(memory, instant)),
        account=account,
        moment=moment,
        composition=composition,
        growth=growth,
        message=message,
        failures=len(failures),
        survived=memory.steps.fatal_oom is None,
    )


def verdict_from_dump(memory: Memory, message: OomMessage) -> Verdict | None:
    """With no failure in the history, its end can stand in for it only if it holds what the message says."""
    end = memory.lifetimes.events.height - 1
    if not message.allocated or abs(memory.lifetimes.allocated_at(end) - message.allocated) > 0.01 * message.allocated:
        return None
    account, composition = with_message(Account(message.request), message), compose(memory, end)
    if message.request > 2 * composition.total:  # nothing says what it was for, and it dwarfs the rest
        groups = composition.groups | {LARGE_ALLOCATION: message.request}
        composition = replace(composition, groups=groups, huge=(message.request,))
    moment = replace(memory.moment(end), site=_site(message))
    return Verdict(judge(account, composition, None), account, moment, composition, message=message)


def verdict_from_message(message: OomMessage, growth: Growth | None = None) -> Verdict:
    account = with_message(Account(message.request), message)
    size = account.allocated or 0
    moment = Moment(size, {cat.UNKNOWN: size} if size else {}, {}, site=_site(message))
    return Verdict(judge(account, None, growth), account, moment, None, growth, message, survived=message.survived)


def _site(message: OomMessage) -> str | None:
    return message.traceback.site(1) if message.traceback else None


def _survived_level(memory: Memory, instant: int) -> int:
    finished = [start for start in memory.steps.starts(s.FORWARD) if start <= instant]
    levels = memory.lifetimes.allocated[finished[0] + 1 : finished[-1] + 1] if finished else pl.Series()
    return levels.sort()[-1] if len(levels) else 0
