"""Why a request failed, judged from the state at that request."""

from __future__ import annotations

from dataclasses import dataclass

import polars as pl

from tracekit import categories as cat
from tracekit import steps as s
from tracekit.growth import Growth
from tracekit.lifetimes import bytes_of
from tracekit.memory import Memory, Moment
from tracekit.oom.account import Account
from tracekit.rules.categories import rule as r
from tracekit.settings import DEEPSPEED
from tracekit.units import GIB

ACTIVATIONS = "activations"
MODEL_STATE = "model_state"
LARGE_ALLOCATION = "large_allocation"
FRAGMENTATION = "fragmentation"
LEAK = "leak"
COMM_BUFFERS = "comm_buffers"
GATHERED_PARAMETERS = "gathered_parameters"
OTHER_PROCESS = "other_process"
UNDETERMINED = "undetermined"

# Shares of the device, or of what PyTorch held and wanted, from which something counts as the cause.
_OTHER_PROCESS_SHARE = 0.10
_LEAK_SHARE = 0.15
_FRAGMENTATION_SHARE = 0.10
_PROVEN_FRAGMENTATION_SHARE = 0.02
_SPARE_SHARE = 0.05
_LEAST_SPARE_SHARE = 0.01
_UNREACHED_SHARE = 0.25
_HUGE_SHARE = 0.08
_MOST_OF_A_STEP = 0.9
_MAX_HUGE = 6
# Bytes count for more the cheaper they are to give up: a bucket is one setting, weights need more GPUs.
_WEIGHTS = {
    COMM_BUFFERS: 2.5,
    GATHERED_PARAMETERS: 2,
    LARGE_ALLOCATION: 2,
    ACTIVATIONS: 2,
    MODEL_STATE: 1,
    UNDETERMINED: 1,
}


@dataclass(frozen=True)
class Composition:
    """What was held and wanted, grouped by the cause that each part would be."""

    groups: dict[str, int]
    huge: tuple[int, ...]  # the sizes that make up `groups[LARGE_ALLOCATION]`
    state_to_come: int  # model state that the first step has yet to allocate, at the least

    @property
    def total(self) -> int:
        return sum(self.groups.values())

    def heaviest(self) -> str:
        return max(self.groups, key=lambda group: self.groups[group] * _WEIGHTS[group])


def compose(memory: Memory, instant: int) -> Composition:
    memory = memory.built_in
    rows = pl.concat([memory.live(instant), memory.request_at(instant).filter("failed")])
    # What an optimizer asks for is at most a few times what it holds already.
    outsized = pl.col("failed") & r.AFTER_BACKWARD & (_MOST_OF_A_STEP * r.SIZE.sum() < r.SIZE)
    is_state = r.labelled(*cat.MODEL_STATE) | (r.labelled(cat.TEMPORARY) & ~r.BETWEEN_STEPS)
    in_pass = (r.IN_FORWARD | r.IN_BACKWARD) & ~pl.col("rule").str.contains("^deepspeed|hook-scratch")
    group = (
        pl.when(r.labelled(cat.PARAMETER_GATHERED) | (pl.col("rule") == "zero3.gather-buffer"))
        .then(pl.lit(GATHERED_PARAMETERS))
        .when(r.labelled(cat.COMM_BUFFER))
        .then(pl.lit(COMM_BUFFERS))
        .when(r.labelled(cat.ACTIVATION, cat.ACTIVATION_GRADIENT, cat.INPUT) | (r.labelled(cat.TEMPORARY) & in_pass))
        .then(pl.lit(ACTIVATIONS))
        .when(is_state & ~outsized)
        .then(pl.lit(MODEL_STATE))
        .otherwise(pl.lit(UNDETERMINED))
    )
    rows = rows.with_columns(group=group).sort("size", descending=True, maintain_order=True)
    huge = _huge(rows)
    rows = rows.with_columns(
        group=pl.when(pl.col("row").is_in(huge["row"].implode()) & r.RECORDED)
        .then(pl.lit(LARGE_ALLOCATION))
        .otherwise("group")
    )
    groups = dict.fromkeys(_WEIGHTS, 0) | dict(rows.group_by("group").agg(r.SIZE.sum()).iter_rows())
    if memory.steps.at(instant)[0] == s.OPTIMIZER:
        # Activations are gone by now, so what predates the capture and is still here is the model.
        older = bytes_of(rows.filter(r.labelled(cat.BEFORE_CAPTURE)))
        groups[MODEL_STATE] += older
        groups[UNDETERMINED] -= older
    return Composition(groups, tuple(huge["size"]), _state_to_come(memory, instant, rows))


def _huge(rows: pl.DataFrame) -> pl.DataFrame:
    """The few tensors that tower over the rest. As many as the model has layers would be its activations."""
    total = bytes_of(rows)
    loose = rows.filter(pl.col("group").is_in([ACTIVATIONS, UNDETERMINED]) & r.RECORDED & ~r.labelled(cat.WORKSPACE))
    sizes = [*loose["size"].head(_MAX_HUGE + 1), 0]
    counts = [
        n for n in range(1, min(_MAX_HUGE, loose.height) + 1) if sizes[n - 1] >= max(_HUGE_SHARE * total, 3 * sizes[n])
    ]
    return loose.head(max(counts, default=0))


def _state_to_come(memory: Memory, instant: int, rows: pl.DataFrame) -> int:
    """Adam makes two moments per stepped weight in its first step, and plain autograd a gradient before it."""
    phase, _, step = memory.steps.at(instant)
    if step > 0 or not memory.steps.starts(s.SETUP) or memory.settings.offload_optimizer:
        return 0

    def held(category: str) -> int:
        return bytes_of(rows.filter(r.labelled(category)))

    if memory.settings.framework == DEEPSPEED and held(cat.MASTER_WEIGHT):
        return max(0, 2 * held(cat.MASTER_WEIGHT) - held(cat.OPTIMIZER_STATE))
    if phase == s.OPTIMIZER:
        return max(0, 2 * held(cat.GRADIENT) - held(cat.OPTIMIZER_STATE)) if held(cat.OPTIMIZER_STATE) else 0
    saves_for_backward = phase == s.BACKWARD or rows.filter(r.labelled(cat.ACTIVATION)).height > 20
    if memory.settings.adapters or not saves_for_backward:
        return 0
    return max(0, held(cat.PARAMETER) - held(cat.GRADIENT))


def judge(account: Account, composition: Composition | None, growth: Growth | None, survived_level: int = 0) -> str:
    """`survived_level` is the most that an earlier, finished step had allocated."""
    shortfall = account.request - (account.headroom or 0)
    others, device = account.other_processes or 0, account.capacity or account.reserved
    cap_refused = account.cap is not None and (account.free or 0) >= account.request
    if others >= max(shortfall, _OTHER_PROCESS_SHARE * device, 1) and not cap_refused:
        return OTHER_PROCESS
    if growth and growth.kept >= _LEAK_SHARE * (composition.total if composition else account.allocated or 1 << 62):
        return LEAK
    if is_unreached(account):
        return UNDETERMINED
    if _is_fragmented(account, composition, survived_level):
        return FRAGMENTATION
    if composition is None:
        return (
            LARGE_ALLOCATION if account.request > 0.5 * (account.cap or account.capacity or 1 << 62) else UNDETERMINED
        )
    heaviest = composition.heaviest()
    # Trimming activations is no cure when the model's state alone will not fit.
    settled_state = composition.groups[MODEL_STATE] + composition.state_to_come
    reach = account.reserved + (account.request if account.headroom is None else account.headroom)
    return MODEL_STATE if settled_state > reach and heaviest != UNDETERMINED else heaviest


def is_unreached(account: Account) -> bool:
    """PyTorch failed far below the device's size, and the input does not say what stood in its way."""
    if account.capped or account.capacity is None or account.allocated is None:
        return False
    missing = (account.unaccounted or 0) - (account.request if account.free is None else 0)
    return missing > max(_UNREACHED_SHARE * account.capacity, 2 * GIB)


def _is_fragmented(account: Account, composition: Composition | None, survived_level: int) -> bool:
    headroom = account.headroom
    if headroom is None:  # a trace: all of the device that is not reserved, less a context's worth
        headroom = 0 if account.capped else max(0, min(account.request, (account.unaccounted or 0) - GIB))
    spare = account.usable_cache + headroom - account.request
    if not account.usable_cache or spare < 0:
        return False
    if (account.allocated or 0) + account.request <= survived_level:
        return account.usable_cache >= _PROVEN_FRAGMENTATION_SHARE * account.reserved
    # No earlier step got this far, so the failed request is seldom the last that the step will make.
    to_come = composition.state_to_come if composition and composition.heaviest() == MODEL_STATE else 0
    margin = (_SPARE_SHARE if composition else _LEAST_SPARE_SHARE) * account.reserved
    return spare >= to_come + margin and account.usable_cache >= _FRAGMENTATION_SHARE * account.reserved


def shortfall_of(account: Account, moment: Moment, composition: Composition | None) -> int:
    """The least that a change must save. Early in a step far more is to come than the failed request."""
    missing = max(0, account.request - (account.headroom or 0))
    if composition is None:
        return missing
    early = moment.phase == s.SETUP or (moment.phase == s.FORWARD and moment.layer is not None)
    to_come = composition.state_to_come if moment.phase == s.OPTIMIZER else 0
    return max(missing + to_come, int(_FRAGMENTATION_SHARE * composition.total) * early)
