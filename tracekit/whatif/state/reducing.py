"""The blocks that gradients pass through: autograd's own, buckets, partitions, and the optimizer step's scratch."""

from __future__ import annotations

from collections.abc import Iterator
from math import inf

from tracekit.frameworks.predicates import SIZE
from tracekit.scenario import Scenario
from tracekit.units import FP32_BYTES, FP64_BYTES, HALF_BYTES
from tracekit.vocabulary import categories
from tracekit.vocabulary.frameworks import DEEPSPEED
from tracekit.whatif.blocks import (
    BRIEFLY,
    BUCKET,
    END,
    PART,
    SMALL_BLOCK,
    START,
    BlockHistory,
    BlockRow,
    MicroStep,
)
from tracekit.whatif.state.optimizer import OptimizerMemory, stepped_element_bytes
from tracekit.whatif.state.resident import after_masters

# A gradient's hook runs this many events after its birth, by when its node has freed what it took in. A recorded
# bucket is sought up to the second figure. Both are chosen, and `benchmarks.whatif` scores the result.
_HOOK_DELAY = 6.4
_LATEST_HOOK = 20

# The instants below are chosen only to put invented blocks in DeepSpeed's order.
# These come after a reduction starts: its copy of the bucket, ZeRO-3's norm under offload, and the partition.
_COPY_MADE, _COPY_FREED = 0.1, 0.2
_REDUCED_NORM_MADE, _REDUCED_NORM_FREED = 0.14, 0.16
_PARTITION_MADE = 0.3
# These come before backward's end, earliest first.
_LATEST_BUCKET_LEAD = 0.7
_LAST_REDUCTION_LEAD = 0.6
_STAGE_0_BUCKET_LEADS = 0.5, 0.3  # made and freed
_LAST_GRADIENT_LEAD = 0.3
_OFFLOAD_NORM_LEADS = 0.25, 0.2  # made and freed
_GRADIENTS_FREED_LEAD = 0.1
# These are shares of the optimizer's step, at which a block is made and freed.
_NORM_SHARES = 0.1, 0.2
_FLAT_GRADIENT_SHARES = 0.3, 0.5
_FP32_GRADIENT_SHARES = 0.4, 0.9
_SCRATCH_SHARES = 0.8, 0.9
_PARTITION_FREED_SHARE = 0.6
# The blocks of `partition_and_scratch` follow these settings, beside where the state lies.
STEP_SETTINGS = ("sub_group_size",)
# From the first of these releases and before the second, ZeRO-1/2 uploads 32-bit masters after an offloaded step.
STAGE_2_UPLOADS = (0, 15), (0, 17)
_STAGE_3_UPLOADS_FROM = (0, 20)  # From this release ZeRO-3 may do so too.


def last_of_step(micro_step: MicroStep, passes: list[MicroStep]) -> MicroStep:
    """Returns the micro-step that the next optimizer step follows, or else the last one."""
    return next(
        (later for later in passes if later.start >= micro_step.start and later.step_end is not None), passes[-1]
    )


def opens_a_step(micro_step: MicroStep, passes: list[MicroStep]) -> bool:
    index = passes.index(micro_step)
    return index == 0 or passes[index - 1].step_end is not None


def gradients(micro_step: MicroStep, passes: list[MicroStep], job: Scenario) -> Iterator[BlockRow]:
    """Yields each weight's own gradient, as autograd makes it.

    From stage 2 each is reduced at once. Before that the first micro-step's stay, and later ones are added in.
    """
    last = last_of_step(micro_step, passes)
    stays = job.zero_stage < 2 and opens_a_step(micro_step, passes)
    until = (last.end or 0) - _GRADIENTS_FREED_LEAD if job.zero_stage else last.within_step(1)
    for made, size in micro_step.gradients:
        yield made, until if stays else made + BRIEFLY, size, categories.GRADIENT


def buckets(history: BlockHistory, passes: list[MicroStep], job: Scenario) -> Iterator[BlockRow]:
    """Yields the buckets that gradients are reduced in. DDP's and ZeRO-3's stay, and the others last a pass or so."""
    size, trained = job.reduce_bucket_size * job.weight_bytes, job.parameters * job.weight_bytes
    # A plain job that is given more ranks is taken to use DDP.
    if job.state_model.has_whole_buckets or (job.framework is None and job.world_size > 1):
        yield after_masters(history), inf, trained, categories.COMM_BUFFER
    if job.framework != DEEPSPEED:
        return
    if job.zero_stage == 3:
        yield after_masters(history), inf, size, categories.COMM_BUFFER
        return
    recorded = history.blocks.filter(PART == BUCKET, END - START > _HOOK_DELAY, SIZE > SMALL_BLOCK)
    for micro_step in passes:
        end = micro_step.end
        if not micro_step.gradients or end is None:
            continue
        if job.zero_stage == 0:
            if micro_step.step_end is not None:
                yield *_before(end, _STAGE_0_BUCKET_LEADS), min(trained, size), categories.COMM_BUFFER
        elif job.zero_stage == 2 or opens_a_step(micro_step, passes):
            # Releases differ in when they make it, so the capture's own moment is kept where there is one.
            first_gradient, _ = micro_step.gradients[0]
            seen = recorded.filter(START.is_between(micro_step.start, first_gradient + _LATEST_HOOK))["start"]
            start = seen[0] if len(seen) else min(first_gradient + _HOOK_DELAY, end - _LATEST_BUCKET_LEAD)
            # Stage 1 reduces only in a step's last micro-step, and holds the bucket until then.
            until = end if job.zero_stage == 2 else last_of_step(micro_step, passes).end or end
            yield start, until, size, categories.COMM_BUFFER
            if job.overlap_comm:  # A second bucket fills while the first is reduced.
                yield start, until, size, categories.COMM_BUFFER


def _before(end: float, leads: tuple[float, float]) -> tuple[float, float]:
    """Returns when a block is made and freed, from how long before `end` each happens."""
    made, freed = leads
    return end - made, end - freed


def _reductions(micro_step: MicroStep, job: Scenario) -> Iterator[tuple[float, list[int]]]:
    """Yields when each collective runs, and the sizes of its gradients. One that exceeds the bucket goes alone."""
    room, end = job.reduce_bucket_size * job.weight_bytes, (micro_step.end or 0) - _LAST_REDUCTION_LEAD
    held: list[int] = []
    filled = 0
    for made, size in micro_step.gradients:
        if held and filled + size > room:
            yield made if job.zero_stage > 1 else end, held
            held, filled = [], 0
        held.append(size)
        filled += size
    if held:
        yield end, held


def bucket_copies(micro_step: MicroStep, job: Scenario) -> Iterator[BlockRow]:
    """Yields the copy that ZeRO makes of a bucket's contents for each collective."""
    if not job.zero_stage or (job.zero_stage == 1 and micro_step.step_end is None):
        return
    groups = list(_reductions(micro_step, job))
    if job.zero_stage == 1:
        groups = groups[-1:]
    for instant, held in groups:
        if len(held) > 1 or job.zero_stage < 3:  # ZeRO-3 scatters a lone gradient as it is.
            yield instant + _COPY_MADE, instant + _COPY_FREED, sum(held), categories.COMM_BUFFER


def partition_and_scratch(
    micro_step: MicroStep, passes: list[MicroStep], job: Scenario, optimizer: OptimizerMemory
) -> Iterator[BlockRow]:
    """Yields this rank's partition of the gradients, and the scratch of the optimizer step if one follows."""
    steps = micro_step.step_end is not None
    if job.offload_optimizer:
        if steps:
            yield from _offloaded_norms(micro_step, job)
            yield optimizer_scratch(micro_step, FP32_BYTES * _uploaded_masters(job))
        return
    if job.zero_stage == 2 or (job.zero_stage == 1 and steps):
        yield _partition(micro_step, passes, job)
    if steps:
        yield from _step_scratch(micro_step, job, optimizer)


def _owned_elements(job: Scenario) -> int:
    return job.share(1, from_stage=1)


def _uploaded_masters(job: Scenario) -> int:
    """Returns the masters that an offloaded step brings to the GPU at once, where it casts them there."""
    if job.release is None:
        return 0
    if job.zero_stage < 3:
        return _owned_elements(job) if STAGE_2_UPLOADS[0] <= job.release < STAGE_2_UPLOADS[1] else 0
    is_pinned = job.release >= _STAGE_3_UPLOADS_FROM and job.pin_memory and not job.optimizer_on_nvme
    casts_on_gpu = is_pinned and not job.offload_param and not job.bf16 and job.weight_bytes == HALF_BYTES
    return min(_owned_elements(job), job.sub_group_size) if casts_on_gpu else 0


def _norm_bytes(gradient_bytes: int, job: Scenario) -> float:
    """Returns the bytes of the 64-bit copy of this rank's slice of a gradient, of which ZeRO takes the norm."""
    if not job.zero_stage:
        return 0
    elements = gradient_bytes // job.weight_bytes
    if job.zero_stage == 3:
        return FP64_BYTES * (elements / job.world_size)
    return FP64_BYTES * min(elements, _owned_elements(job))


def _offloaded_norms(micro_step: MicroStep, job: Scenario) -> Iterator[BlockRow]:
    """Yields the scratch for the gradients' norms, which an offloaded step still takes on the GPU."""
    if job.zero_stage == 3:
        for instant, held in _reductions(micro_step, job):
            size = _norm_bytes(max(held), job)
            yield instant + _REDUCED_NORM_MADE, instant + _REDUCED_NORM_FREED, size, categories.TEMPORARY
    else:
        size = _norm_bytes(micro_step.largest_gradient, job)
        yield *_before(micro_step.end or 0, _OFFLOAD_NORM_LEADS), size, categories.TEMPORARY


def _partition(micro_step: MicroStep, passes: list[MicroStep], job: Scenario) -> BlockRow:
    """Returns ZeRO-1/2's partition of the gradients, which it makes once it has reduced one that this rank owns."""
    elements, end = _owned_elements(job), micro_step.end or 0
    # Rank 0 owns the first weights, whose gradients come last.
    owned, first_owned = 0, end - _LAST_GRADIENT_LEAD
    for made, size in reversed(micro_step.gradients):
        if owned < elements * job.weight_bytes:
            owned, first_owned = owned + size, made
    later = (instant for instant, _ in _reductions(micro_step, job) if instant > first_owned)
    start = next(later, end - _LAST_REDUCTION_LEAD) + _PARTITION_MADE
    until = end
    if opens_a_step(micro_step, passes) or job.zero_stage == 1:
        until = last_of_step(micro_step, passes).within_step(_PARTITION_FREED_SHARE)
    element_bytes = FP32_BYTES if job.fp32_gradients else job.weight_bytes
    return start, until, max(owned, elements * element_bytes), categories.GRADIENT


def _step_scratch(micro_step: MicroStep, job: Scenario, optimizer: OptimizerMemory) -> Iterator[BlockRow]:
    """Yields what a step on the GPU makes: a norm's scratch, flat copies of the gradients, and the optimizer's own."""

    def block(shares: tuple[float, float], size: float, category: str) -> BlockRow:
        made, freed = shares
        return micro_step.within_step(made), micro_step.within_step(freed), size, category

    yield block(_NORM_SHARES, _norm_bytes(micro_step.largest_gradient, job), categories.TEMPORARY)
    stepped = _owned_elements(job)
    if job.zero_stage == 3:  # It steps one sub-group at a time.
        stepped = min(stepped, job.sub_group_size)
    half_precision = job.weight_bytes == HALF_BYTES
    if job.state_model.has_masters and (job.zero_stage or half_precision):
        if job.zero_stage and half_precision:
            yield block(_FLAT_GRADIENT_SHARES, stepped * HALF_BYTES, categories.GRADIENT)
        yield block(_FP32_GRADIENT_SHARES, stepped * FP32_BYTES, categories.GRADIENT)
    yield optimizer_scratch(micro_step, optimizer.scratch * stepped * stepped_element_bytes(job))


def optimizer_scratch(micro_step: MicroStep, size: float) -> BlockRow:
    made, freed = (micro_step.within_step(share) for share in _SCRATCH_SHARES)
    return made, freed, size, categories.TEMPORARY
