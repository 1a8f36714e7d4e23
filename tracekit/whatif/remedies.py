"""The changes that would let a failed job run, cheapest first, each with what it would save."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from tracekit import advice
from tracekit import categories as cat
from tracekit import ds_config as ds
from tracekit.device import Device
from tracekit.errors import TracekitError
from tracekit.oom import cause as k
from tracekit.settings import DEEPSPEED, FSDP
from tracekit.units import scientific
from tracekit.whatif.estimate import Estimate, Remedies, Remedy
from tracekit.whatif.keys import Changes, Times
from tracekit.whatif.predictor import Predictor

_WORTH_TELLING = 0.05
_SHOWN = 4
_ENOUGH = 3  # fixes that fit, after which the dearer ones are not tried
# No setting cures these.
_BEYOND_SETTINGS = (k.LEAK, k.OTHER_PROCESS)


@dataclass(frozen=True)
class _Candidate:
    changes: Changes
    how: str
    cost: str


def find_remedies(predictor: Predictor, device: Device) -> Remedies:
    need = predictor.unchanged
    if (cause := device.oom.cause if device.oom else None) in _BEYOND_SETTINGS or predictor.room is None:
        return Remedies(need, (), None)
    largest = largest_micro_batch(predictor, {})
    tried = []
    for candidate in _candidates(predictor, device, need, largest):
        with suppress(TracekitError):  # one that the capture cannot support is not offered
            tried.append((candidate, predictor.predict(candidate.changes)))
        if sum(found.fits is True for _, found in tried) == _ENOUGH:
            break
    useful = [(candidate, found) for candidate, found in tried if _helps(candidate, found, need)]
    enough = (True, None) if predictor.unknown_room else (True,)
    if useful and not any(found.fits in enough for _, found in useful):
        useful += _combined(predictor, useful)
    # A stable sort: within each verdict they stay in order of cost.
    useful.sort(key=lambda entry: (True, None, False).index(entry[1].fits))
    if cause == k.FRAGMENTATION:
        useful.sort(key=lambda entry: "expandable_segments" not in entry[0].changes or entry[1].fits is False)
    hopeful = [entry for entry in useful if entry[1].fits is not False] or useful
    cached = device.oom.account.usable_cache if device.oom else max(0, (need.reserved or 0) - need.peak)
    remedies = (Remedy(one.how, one.cost, need.peak - found.peak or cached, found) for one, found in hopeful[:_SHOWN])
    return Remedies(need, tuple(remedies), largest, predictor.failed_pass_scale)


def largest_micro_batch(predictor: Predictor, changes: Changes) -> int | None:
    """The largest that is sure to fit, with the other `changes` and the accumulation that a smaller one needs."""
    present = predictor.now.micro_batch
    if present is None or predictor.room is None:
        return None

    def fits(batch: int) -> bool:
        steps = predictor.now.gradient_accumulation_steps * -(-present // batch)
        return predictor.predict({ds.ACCUMULATION: steps} | changes | {"micro_batch": batch}).fits is True

    low, high = 0, present
    while high < 64 * present and fits(high):
        low, high = high, 2 * high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def _helps(candidate: _Candidate, found: Estimate, need: Estimate) -> bool:
    if "expandable_segments" in candidate.changes:
        return found.fits is not False and need.fits is False
    return need.peak - found.peak > (0 if found.fits else _WORTH_TELLING * need.peak)


def _combined(predictor: Predictor, useful: list[tuple[_Candidate, Estimate]]) -> list[tuple[_Candidate, Estimate]]:
    """The cheapest few together, where none is sure to be enough alone."""
    first, together = useful[0][0], []
    for candidate, _ in useful[1:]:
        if not first.changes.keys().isdisjoint(candidate.changes):
            continue
        cost = candidate.cost if first.cost == "free" else f"{first.cost}; {candidate.cost}"
        first = _Candidate(first.changes | candidate.changes, f"{first.how}, and {candidate.how}", cost)
        with suppress(TracekitError):
            together.append((first, predictor.predict(first.changes)))
            if together[-1][1].fits:
                return together[-1:]
    return [entry for entry in together if entry[1].fits is None][:1]


def _candidates(predictor: Predictor, device: Device, need: Estimate, largest: int | None) -> Iterator[_Candidate]:
    """In order of what they cost the user."""
    now, settings = predictor.now, device.settings
    zero = now.framework == DEEPSPEED and now.zero_stage > 0
    if not now.expandable_segments and predictor.can_replay:
        yield _Candidate({"expandable_segments": True}, "set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True", "free")
    smaller = advice.smaller_bucket(now.reduce_bucket_size, now.parameters)
    if zero and now.reduce_bucket_size > 10_000_000:
        how = f"lower reduce_bucket_size from {scientific(now.reduce_bucket_size)} to {scientific(smaller)} elements"
        yield _Candidate({"reduce_bucket_size": smaller}, how, "free")
    if now.zero_stage == 3 and need.by_category.get(cat.PARAMETER_GATHERED) and now.stage3_max_reuse_distance:
        default = int(ds.DEFAULTS[ds.MAX_REUSE])
        distance = default if now.stage3_max_reuse_distance > default else 0
        how = (
            f"lower stage3_max_reuse_distance{' and stage3_max_live_parameters' * bool(distance)} "
            f"to {scientific(distance)}"
        )
        yield _Candidate({"stage3_max_reuse_distance": distance}, how, "more gathers")
    in_order = [_smaller_batch(predictor, largest), None if now.checkpointing else _checkpointing(device)]
    # Under ZeRO-3 each further micro-step gathers every weight again, which costs more than recomputing.
    yield from filter(None, in_order[::-1] if now.zero_stage == 3 else in_order)
    if now.framework == DEEPSPEED and now.zero_stage < 3 and now.world_size > 1:
        yield _Candidate({"zero_stage": 3}, "set zero_optimization.stage to 3", "more communication")
    # With the ranks unknown, one is the worst case.
    adopted: Changes = {"reduce_bucket_size": smaller, **({} if now.world_size_known else {"world_size": 1})}
    if now.framework != FSDP and not now.offload_optimizer:
        stage: Changes = {} if zero else {"zero_stage": 2, **adopted}
        first = "" if zero else f"use DeepSpeed ZeRO-2 with reduce_bucket_size {scientific(smaller)}, and "
        yield _Candidate(
            stage | {"offload_optimizer": True}, first + 'set offload_optimizer.device to "cpu"', "a much slower step"
        )
    if not zero and now.framework != FSDP:
        both: Changes = {"zero_stage": 3, **adopted, "offload_optimizer": True, "offload_param": True}
        how = (
            "use DeepSpeed ZeRO-3 with zero.Init and reduce_bucket_size "
            f"{scientific(smaller)}, and offload both optimizer and weights"
        )
        yield _Candidate(both, how, "a much slower step")
    if now.zero_stage == 3 and now.offload_optimizer and not now.offload_param:
        yield _Candidate({"offload_param": True}, 'set offload_param.device to "cpu"', "a slower step")
    if (zero or now.framework == FSDP) and now.world_size_known:
        yield _Candidate({"world_size": 2 * now.world_size}, f"run on {2 * now.world_size} GPUs", "more GPUs")
    elif not zero and settings.framework != FSDP:
        ranks = max(8, now.world_size)
        sharded: Changes = {"zero_stage": 3, "world_size": ranks, "reduce_bucket_size": smaller}
        yield _Candidate(sharded, f"shard it over {ranks} GPUs with ZeRO-3 or FSDP", "more GPUs")


def _checkpointing(device: Device) -> _Candidate:
    return _Candidate({"checkpointing": True}, advice.checkpointing(device.settings), "about a third more compute")


def _smaller_batch(predictor: Predictor, largest: int | None) -> _Candidate | None:
    present, steps = predictor.now.micro_batch, predictor.now.gradient_accumulation_steps
    if present is None:
        return _Candidate(
            {"micro_batch": Times(0.5), ds.ACCUMULATION: 2 * steps},
            "halve the micro-batch, with 2x the accumulation",
            "more micro-steps",
        )
    # Only a divisor keeps the global batch.
    batch = max((size for size in range(1, min(largest or 1, present - 1) + 1) if present % size == 0), default=0)
    how = f"lower the micro-batch from {present} to {batch}, with {present // max(batch, 1)}x the accumulation"
    changes: Changes = {"micro_batch": batch, ds.ACCUMULATION: steps * present // max(batch, 1)}
    return _Candidate(changes, how, "more micro-steps") if batch else None
