"""The verdict on an out-of-memory error, from a capture and any log beside it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from tracekit.evidence.capture import OOM
from tracekit.evidence.log import OomMessage
from tracekit.memory.composition import compose
from tracekit.memory.labelled import Memory
from tracekit.memory.leaks import find_growth
from tracekit.memory.segments import segments_at
from tracekit.oom.accounting import ROUNDING_SHARE, account_at, describes, rounding_at, with_message
from tracekit.oom.cause import judge
from tracekit.oom.scene import Scene
from tracekit.oom.search import culprit_in_memory
from tracekit.oom.site_ages import site_ages_at
from tracekit.summary.culprit import Culprit
from tracekit.summary.oom import Account, Verdict
from tracekit.vocabulary import causes, culprits, phases
from tracekit.vocabulary.activities import WHEN

# A request this many times all that is held is itself the cause, whatever it was for. The figure is chosen.
_DWARFING_RATIO = 2


def verdict_from_capture(memory: Memory, messages: Sequence[OomMessage]) -> Verdict | None:
    """Judges the last failed request in the history, helped by a message about it. Returns None if none failed."""
    failures = memory.lifetimes.events.filter(pl.col("action") == OOM)["position"]
    if failures.is_empty():
        return None
    instant = failures[-1]
    account, moment = account_at(memory, instant), memory.moment(instant)
    message = next((message for message in reversed(messages) if describes(message, account)), None)
    if message:
        account = with_message(account, message)
        # A traceback has the line that ran, where a trace has only the line at which its function starts.
        moment = replace(moment, site=_failing_site(message) or moment.site)
    composition, growth = compose(memory, instant), find_growth(memory, instant)
    cause = judge(account, composition, growth, _survived_level(memory, instant))
    verdict = Verdict(
        cause=cause,
        account=account,
        moment=moment,
        composition=composition,
        growth=growth,
        message=message,
        failures=len(failures),
        survived=memory.steps.fatal_oom is None,
    )
    return _with_culprit_in(memory, instant, verdict)


def _with_culprit_in(memory: Memory, instant: int, verdict: Verdict) -> Verdict:
    scene = Scene(memory.built_in, instant, verdict.account, verdict.moment, verdict.growth)
    if scene.activity is not verdict.moment.activity:
        moment = replace(verdict.moment, activity=scene.activity, when=WHEN[scene.activity], layer=None)
        verdict, scene = replace(verdict, moment=moment), replace(scene, moment=moment)
    verdict = _blaming(verdict, culprit_in_memory(scene))
    if scene.walk:
        moment = replace(verdict.moment, holders=memory.walked.account_at(instant))
        return replace(verdict, moment=moment, request=scene.request)
    if verdict.cause == causes.UNDETERMINED and verdict.culprit is None:
        return replace(verdict, site_ages=site_ages_at(memory, instant))
    return verdict


def _blaming(verdict: Verdict, culprit: Culprit | None) -> Verdict:
    """Adds the culprit, unless the job would have run as it is on a GPU of its own, or with its cache in one piece."""
    if culprit is None or verdict.cause == causes.OTHER_PROCESS:
        return verdict
    if verdict.cause == causes.FRAGMENTATION and culprit.name not in culprits.GROWING:
        return verdict
    return replace(verdict, culprit=culprit, cause=culprit.cause or verdict.cause)


def verdict_from_dump(memory: Memory, message: OomMessage) -> Verdict | None:
    """Judges a logged failure that the history lacks, by the history's end.

    The end can stand in for the failure only if it holds what the message says. Otherwise this returns None.
    """
    end = memory.lifetimes.events.height - 1
    rounding = rounding_at(memory, end, segments_at(memory, end))
    held = memory.lifetimes.allocated_at(end) + rounding
    if not message.allocated or abs(held - message.allocated) > ROUNDING_SHARE * message.allocated:
        return None
    account, composition = (
        with_message(Account(message.request, held, rounding=rounding), message),
        compose(memory, end),
    )
    if message.request > _DWARFING_RATIO * composition.total:
        groups = composition.groups | {causes.LARGE_ALLOCATION: message.request}
        composition = replace(composition, groups=groups, huge=(message.request,))
    moment = replace(memory.moment(end), site=_failing_site(message))
    verdict = Verdict(judge(account, composition, None), account, moment, composition, message=message)
    return _with_culprit_in(memory, end, verdict)


def _failing_site(message: OomMessage) -> str | None:
    return message.traceback.site(1) if message.traceback else None


def _survived_level(memory: Memory, instant: int) -> int:
    """Returns the most that was allocated from the first forward pass to the start of the latest before `instant`."""
    finished = [start for start in memory.steps.starts(phases.FORWARD) if start <= instant]
    levels = memory.lifetimes.allocated[finished[0] + 1 : finished[-1] + 1] if finished else pl.Series()
    return levels.sort()[-1] if len(levels) else 0
