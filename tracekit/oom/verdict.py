"""The verdict on an out-of-memory error, from a capture and any log beside it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import polars as pl

from tracekit.evidence.capture import OOM
from tracekit.evidence.log import OomMessage
from tracekit.frameworks.predicates import RECORDED
from tracekit.lifetimes.replay import bytes_of
from tracekit.memory.composition import Composition, compose
from tracekit.memory.labelled import Memory, Moment, Site
from tracekit.memory.leaks import Growth, find_growth
from tracekit.memory.segments import segments_at
from tracekit.oom.accounting import ROUNDING_SHARE, Account, account_at, describes, rounding_at, with_message
from tracekit.oom.cause import judge
from tracekit.oom.culprit import Culprit
from tracekit.oom.request import Request
from tracekit.oom.scene import Scene
from tracekit.oom.search import culprit_in_memory
from tracekit.vocabulary import categories, causes, culprits, phases
from tracekit.vocabulary.activities import WHEN
from tracekit.vocabulary.instants import BEFORE
from tracekit.vocabulary.note import Note

# All three are chosen. So many places are listed, each from this share of the memory.
_LISTED = 3
_LEAST_SHARE = 0.05
# A place is growing if it has made and kept blocks at this many separate times.
_LEAST_TIMES = 3


# A request this many times all that is held is itself the cause, whatever it was for. The figure is chosen.
_DWARFING_RATIO = 2


@dataclass(frozen=True)
class SiteAge:
    """What one place in the code holds at a failure."""

    site: Site
    since: str  # This says when the oldest of its blocks was made, as `Moment.when` does.
    is_growing: bool


def site_ages_at(memory: Memory, instant: int) -> tuple[SiteAge, ...]:
    """Returns where the memory was made, since when, and whether it grows, for a failure of unknown cause."""
    live, stacks = memory.live(instant), memory.capture.stacks
    site_ages = []
    for site in memory.sites(live)[:_LISTED]:
        if site.size < _LEAST_SHARE * bytes_of(live):
            break
        own = [stack for stack in live["stack"].unique() if stacks.site(stack) == site.place]
        blocks = live.filter(pl.col("stack").is_in(own), category=site.category)
        oldest = min(blocks["born"])
        since = "before the capture" if oldest == BEFORE else memory.when(oldest)
        # With no passes to count, a time is a run of its requests with no other code's in between.
        requests = memory.table.filter(RECORDED, pl.col("born") <= instant).with_columns(time=pl.col("stack").rle_id())
        times = requests.filter(pl.col("row").is_in(blocks["row"].implode()))
        has_passes = len(memory.steps.starts(phases.FORWARD)) >= _LEAST_TIMES
        is_growing = times["micro_step" if has_passes else "time"].n_unique() >= _LEAST_TIMES
        site_ages.append(SiteAge(site, since, is_growing and site.category not in categories.MODEL_STATE))
    return tuple(site_ages)


@dataclass(frozen=True)
class Verdict:
    """The cause of an out-of-memory error, with the evidence for it."""

    cause: str
    account: Account
    moment: Moment
    composition: Composition | None = None
    growth: Growth | None = None
    message: OomMessage | None = None
    failures: int = 1
    culprit: Culprit | None = None
    site_ages: tuple[SiteAge, ...] = ()  # These are given where no cause is known.
    evidence: tuple[Note, ...] = ()  # This is what a cause without a culprit was inferred from.
    request: Request | None = None  # This is the statement that failed, if the recorder saw it.
    survived: bool = False  # the program caught the error and trained on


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
