"""The verdict on an out-of-memory error: its cause and its culprit, from a capture and any log beside it."""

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
from tracekit.oom.accounting import (
    FRAGMENTATION_SHARE,
    ROUNDING_SHARE,
    Account,
    account_at,
    describes,
    failed_far_below_capacity,
    rounding_at,
    with_message,
)
from tracekit.oom.captured import CapturedOom
from tracekit.oom.culprit import Culprit
from tracekit.oom.request import Request
from tracekit.oom.search import culprit_in_capture
from tracekit.units import GIB
from tracekit.vocabulary import categories, causes, culprits, phases
from tracekit.vocabulary.activities import WHEN
from tracekit.vocabulary.instants import BEFORE
from tracekit.vocabulary.note import Note

# Something counts as the cause from these shares. They are chosen, and tested on the failures among the fixtures.
# Other processes must hold this share of the device.
OTHER_PROCESS_SHARE = 0.10
# What earlier passes left behind must be this share of what PyTorch held and wanted.
LEAK_SHARE = 0.15
# With only a message to go by, one request must be this share of the device or of its cap.
_LARGE_REQUEST_SHARE = 0.5
# Where an earlier step allocated as much, this share of the reserved bytes lying idle proves fragmentation.
PROVEN_FRAGMENTATION_SHARE = 0.02
# Where none did, this share must be left over after the request. The second applies to a message without a capture.
SPARE_SHARE = 0.05
_LEAST_SPARE_SHARE = 0.01
# A request this many times all that is held is itself the cause, whatever it was for. The figure is chosen.
_HUGE_REQUEST_RATIO = 2
# This is a round figure for the CUDA context and libraries, which take 0.7 to 1.3 GiB in the fixtures' logs.
_CONTEXT_BYTES = GIB
# An unknown total is taken to be so large that nothing is a share of it.
_UNKNOWN_TOTAL = 1 << 62

# Where no cause is known, so many places in the code are listed, each from this share of the memory. Both are chosen.
_SITES_LISTED = 3
_LEAST_SITE_SHARE = 0.05
# A place is growing if it has made and kept blocks at this many separate times. It is chosen.
_LEAST_TIMES = 3


@dataclass(frozen=True)
class SiteAge:
    """What one place in the code holds at a failure."""

    site: Site
    since: str  # This says when the oldest of its blocks was made, as `Moment.when` does.
    is_growing: bool


@dataclass(frozen=True)
class Verdict:
    """The cause of an out-of-memory error, with the evidence for it."""

    cause: str
    account: Account
    moment: Moment
    composition: Composition | None = None
    growth: Growth | None = None
    message: OomMessage | None = None
    failures: int = 1  # The failed requests in the history, of which this is the last.
    culprit: Culprit | None = None
    site_ages: tuple[SiteAge, ...] = ()  # These are given where no cause is known.
    evidence: tuple[Note, ...] = ()  # This is what a cause without a culprit was inferred from.
    contributor: str | None = None  # This other cause is too small to blame, and yet covers the request.
    statement: str | None = None  # A traceback quotes this as the line that failed.
    reason: Note | None = None  # It ends the title, where the cause's usual words would say too much or too little.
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
    cause = judge_cause(account, composition, growth, _survived_level(memory, instant))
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
    return _with_culprit_from_capture(memory, instant, verdict)


def verdict_from_dump(memory: Memory, message: OomMessage) -> Verdict | None:
    """Judges a failure that only the log shows, by the memory at the end of a snapshot that was dumped after it.

    That end can stand in for the failure only if it holds what the message says. Otherwise this returns None.
    """
    end = memory.lifetimes.events.height - 1
    rounding = rounding_at(memory, end, segments_at(memory, end))
    held = memory.lifetimes.allocated_at(end) + rounding
    if not message.allocated or abs(held - message.allocated) > ROUNDING_SHARE * message.allocated:
        return None
    account = with_message(Account(message.request, held, rounding=rounding), message)
    composition = compose(memory, end)
    if message.request > _HUGE_REQUEST_RATIO * composition.total:
        groups = composition.groups | {causes.LARGE_ALLOCATION: message.request}
        composition = replace(composition, groups=groups, huge=(message.request,))
    moment = replace(memory.moment(end), site=_failing_site(message))
    verdict = Verdict(judge_cause(account, composition, None), account, moment, composition, message=message)
    return _with_culprit_from_capture(memory, end, verdict)


def _failing_site(message: OomMessage) -> str | None:
    return message.traceback.site(1) if message.traceback else None


def judge_cause(
    account: Account, composition: Composition | None, growth: Growth | None, survived_level: int = 0
) -> str:
    """Returns the first of the `causes` that the evidence supports.

    `survived_level` is the most that an earlier, finished step had allocated.
    """
    shortfall = account.request - (account.headroom or 0)
    others, device = account.other_processes or 0, account.capacity or account.reserved
    cap_refused = account.cap is not None and (account.free or 0) >= account.request
    if others >= max(shortfall, OTHER_PROCESS_SHARE * device, 1) and not cap_refused:
        return causes.OTHER_PROCESS
    held = composition.total if composition else account.allocated or _UNKNOWN_TOTAL
    if growth and growth.kept >= LEAK_SHARE * held:
        return causes.LEAK
    if failed_far_below_capacity(account):
        return causes.UNDETERMINED
    if _is_fragmented(account, composition, survived_level):
        return causes.FRAGMENTATION
    if composition is None:
        room = account.cap or account.capacity or _UNKNOWN_TOTAL
        return causes.LARGE_ALLOCATION if account.request > _LARGE_REQUEST_SHARE * room else causes.UNDETERMINED
    heaviest = composition.heaviest()
    # Trimming activations is no cure when the model's state alone will not fit.
    full_state = composition.groups[causes.MODEL_STATE] + composition.state_to_come
    room = account.reserved + (account.request if account.headroom is None else account.headroom)
    return causes.MODEL_STATE if full_state > room and heaviest != causes.UNDETERMINED else heaviest


def _is_fragmented(account: Account, composition: Composition | None, survived_level: int) -> bool:
    """Tells whether the step would have had room, had the idle cache been in one piece."""
    headroom = account.headroom
    if headroom is None:  # A trace does not give it. Take what is not reserved, less the CUDA context.
        headroom = 0 if account.capped else max(0, min(account.request, (account.unaccounted or 0) - _CONTEXT_BYTES))
    spare = account.usable_cache + headroom - account.request
    if not account.usable_cache or spare < 0:
        return False
    if (account.allocated or 0) - account.rounding + account.request <= survived_level:
        return account.usable_cache >= PROVEN_FRAGMENTATION_SHARE * account.reserved
    # No earlier step got this far, so the failed request is seldom the last that the step will make.
    to_come = composition.state_to_come if composition and composition.heaviest() == causes.MODEL_STATE else 0
    if composition and composition.is_first_forward:
        # The rest of the pass, and backward after it, are taken to need as much again.
        to_come += composition.groups[causes.ACTIVATIONS] + composition.groups[causes.LARGE_ALLOCATION]
    margin = (SPARE_SHARE if composition else _LEAST_SPARE_SHARE) * account.reserved
    return spare >= to_come + margin and account.usable_cache >= FRAGMENTATION_SHARE * account.reserved


def _survived_level(memory: Memory, instant: int) -> int:
    """Returns the most that was allocated from the first forward pass to the start of the latest before `instant`."""
    finished = [start for start in memory.steps.starts(phases.FORWARD) if start <= instant]
    levels = memory.lifetimes.allocated[finished[0] + 1 : finished[-1] + 1] if finished else pl.Series()
    return levels.sort()[-1] if len(levels) else 0


def _with_culprit_from_capture(memory: Memory, instant: int, verdict: Verdict) -> Verdict:
    """Adds the culprit, and what a recording knows: the activity, the holders and the statement that failed."""
    oom = CapturedOom(memory.built_in, instant, verdict.account, verdict.moment, verdict.growth)
    if oom.activity is not verdict.moment.activity:
        moment = replace(verdict.moment, activity=oom.activity, when=WHEN[oom.activity], layer=None)
        verdict, oom = replace(verdict, moment=moment), replace(oom, moment=moment)
    verdict = _with_culprit(verdict, culprit_in_capture(oom))
    if oom.walk:
        moment = replace(verdict.moment, holders=memory.walked.holders_at(instant))
        return replace(verdict, moment=moment, request=oom.request)
    if verdict.cause == causes.UNDETERMINED and verdict.culprit is None:
        return replace(verdict, site_ages=_site_ages_at(memory, instant))
    return verdict


def _with_culprit(verdict: Verdict, culprit: Culprit | None) -> Verdict:
    """Adds the culprit, unless the job would have run as it is on a GPU of its own, or with its cache in one piece."""
    if culprit is None or verdict.cause == causes.OTHER_PROCESS:
        return verdict
    if verdict.cause == causes.FRAGMENTATION and culprit.name not in culprits.GROWING:
        return verdict
    return replace(verdict, culprit=culprit, cause=culprit.cause or verdict.cause)


def _site_ages_at(memory: Memory, instant: int) -> tuple[SiteAge, ...]:
    """Returns where the memory was made, since when, and whether it grows, for a failure of unknown cause."""
    live, stacks = memory.live(instant), memory.capture.stacks
    site_ages = []
    for site in memory.sites(live)[:_SITES_LISTED]:
        if site.size < _LEAST_SITE_SHARE * bytes_of(live):
            break
        own = [stack for stack in live["stack"].unique() if stacks.site(stack) == site.place]
        blocks = live.filter(pl.col("stack").is_in(own), category=site.category)
        oldest = min(blocks["born"])
        since = "before the capture" if oldest == BEFORE else memory.when(oldest)
        # Where there are no passes to count, consecutive requests from one stack count as one time.
        requests = memory.table.filter(RECORDED, pl.col("born") <= instant).with_columns(time=pl.col("stack").rle_id())
        times = requests.filter(pl.col("row").is_in(blocks["row"].implode()))
        has_passes = len(memory.steps.starts(phases.FORWARD)) >= _LEAST_TIMES
        is_growing = times["micro_step" if has_passes else "time"].n_unique() >= _LEAST_TIMES
        site_ages.append(SiteAge(site, since, is_growing and site.category not in categories.MODEL_STATE))
    return tuple(site_ages)
