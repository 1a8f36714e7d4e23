"""Which fixes shrink each kind of memory, best first. Those whose preconditions fail are dropped later."""

from __future__ import annotations

from tracekit.evidence.capture import Contents
from tracekit.evidence.job import JobFacts
from tracekit.fix_catalogue import for_culprits, for_evidence, for_logs, for_room, for_speed
from tracekit.fix_catalogue.fix import Fix
from tracekit.frameworks.deepspeed import config_keys
from tracekit.frameworks.deepspeed.config import release
from tracekit.frameworks.deepspeed.sizing import (
    small_bucket_elements,
)
from tracekit.frameworks.names import DDP, DEEPSPEED, FSDP
from tracekit.measured_device import MeasuredDevice
from tracekit.memory.labelled import Moment
from tracekit.memory.leaks import Growth
from tracekit.oom import keepers
from tracekit.units import scientific
from tracekit.vocabulary import categories, causes, phases
from tracekit.vocabulary.activities import OUTSIDE_TRAINING, Activity

# Weights that are this share of all memory leave nothing for an optimizer's offload to gain.
_ONLY_WEIGHTS_SHARE = 0.8
# An optimizer's scratch is worth a fix from this share.
_SCRATCH_SHARE = 0.05


def for_group(group: str, device: MeasuredDevice, moment: Moment) -> list[Fix]:
    """Returns the fixes for one of the groups that `memory.composition` sorts memory into."""
    if moment.activity in OUTSIDE_TRAINING:
        return _outside_training(group, moment)
    if group == causes.ACTIVATIONS:
        return for_activations(device.facts)
    if group == causes.LARGE_ALLOCATION:
        return for_large_tensors(device.facts, moment)
    if group == causes.MODEL_STATE:
        return for_model_state(device.facts, moment)
    if group == causes.COMM_BUFFERS:
        return for_comm_buffers(device.facts, *device.bucket_and_model)
    if group == causes.GATHERED_PARAMETERS:
        return for_gathered(device.facts)
    return []


def _outside_training(group: str, moment: Moment) -> list[Fix]:
    """Checkpointing, accumulation and an optimizer's offload are of no use here."""
    if moment.activity in (Activity.SAVING, Activity.LOADING):
        return [for_room.CHECK_THE_SHAPE()] if group == causes.LARGE_ALLOCATION else []
    fixes = [for_culprits.SMALLER_EVALUATION_BATCH(line=moment.call), for_culprits.EVALUATE_IN_16_BITS()]
    if moment.activity is Activity.GENERATION:
        fixes = [for_culprits.FEWER_PROMPTS(line=moment.call), for_culprits.SHORTER_GENERATIONS()]
    if group == causes.LARGE_ALLOCATION and moment.is_outside_the_model:
        return [for_culprits.COMPUTE_IN_PIECES(line=moment.call), fixes[1]]
    if group == causes.MODEL_STATE and not moment.of(categories.OPTIMIZER_STATE, categories.GRADIENT):
        return [for_culprits.QUANTISE_OR_SPREAD(), fixes[0]]
    return fixes


def for_activations(facts: JobFacts) -> list[Fix]:
    return [for_room.CHECKPOINTING(), _smaller_batch(facts)]


def _smaller_batch(facts: JobFacts) -> Fix:
    if facts.micro_batch == 1:
        return for_room.SHORTER_SEQUENCES()
    return for_room.SMALLER_MICRO_BATCH(present=facts.micro_batch)


def for_large_tensors(facts: JobFacts, moment: Moment) -> list[Fix]:
    if moment.phase is None and moment.activity is Activity.TRAINING:  # A traceback may give no phase.
        return [_smaller_batch(facts)]
    if moment.phase not in (phases.FORWARD, phases.BACKWARD):
        return [for_room.CHECK_THE_SHAPE()]
    guess = for_room.FUSE_ATTENTION_IF_SCORES if moment.layer else for_room.CHUNK_LOSS_IF_LOGITS
    return [_smaller_batch(facts), guess()]


def for_model_state(facts: JobFacts, moment: Moment) -> list[Fix]:
    if facts.strategy == DEEPSPEED:
        return _for_deepspeeds_state(facts, moment)
    if facts.strategy == FSDP:
        return [for_room.MORE_GPUS_OR_FSDP_OFFLOAD()]
    fixes = [for_room.SHARD_OR_OFFLOAD()]
    scratch = moment.of(categories.TEMPORARY)
    if moment.phase == phases.OPTIMIZER and scratch > _SCRATCH_SHARE * moment.size:
        fixes.insert(0, for_room.FUSED_OPTIMIZER(scratch=scratch))
    return [*fixes, for_room.QUANTISE_FROZEN() if facts.adapters else for_room.SMALLER_OPTIMIZER()]


def _for_deepspeeds_state(facts: JobFacts, moment: Moment) -> list[Fix]:
    is_only_weights = moment.of(categories.PARAMETER) > _ONLY_WEIGHTS_SHARE * moment.size
    if is_only_weights and moment.phase == phases.SETUP and facts.zero_stage == 3 and not facts.zero_init:
        return [for_room.BUILD_SHARDED()]
    fixes = []
    if not (is_only_weights and facts.adapters):
        fixes.append(for_room.OFFLOAD_OPTIMIZER() if facts.zero_stage else for_room.ADOPT_OFFLOAD())
    fixes.append(for_room.OFFLOAD_WEIGHTS() if facts.zero_stage == 3 else for_room.ZERO_STAGE_3())
    if facts.zero_stage:
        fixes.append(for_room.MORE_GPUS())
    return fixes


def for_comm_buffers(facts: JobFacts, elements: int | None, model: int | None = None, two: bool = False) -> list[Fix]:
    """`elements` is the bucket's present size, `model` that of all the gradients, and `two` says that it has a twin."""
    if facts.strategy == FSDP:
        return [for_room.SMALLER_UNITS()]
    if facts.strategy == DDP or not (elements or facts.strategy):
        return [for_room.BUCKET_VIEWS()]
    elements = elements or (facts.config.reduce_bucket_size if facts.config else None)
    fixes = [smaller_bucket(elements, model)]
    if two or (facts.overlap_comm and facts.zero_stage != 3):
        fixes.append(for_room.ONE_BUCKET())
    return fixes


def smaller_bucket(elements: int | None, model: int | None) -> Fix:
    size = small_bucket_elements(elements, model)
    return for_room.SMALLER_BUCKET({"reduce_bucket_size": size}, present=elements, size=size)


def for_host(facts: JobFacts) -> list[Fix]:
    fixes = []
    if facts.offload_param:
        fixes.append(for_room.WEIGHTS_OFF_THE_HOST())
    if facts.offload_optimizer:
        fixes.append(for_room.OPTIMIZER_OFF_THE_HOST())
    if facts.zero_stage == 3 and not facts.zero_init:
        fixes.append(for_room.LOAD_SHARDED())
    return [*fixes, for_room.MORE_RAM()]


def for_gathered(facts: JobFacts) -> list[Fix]:
    if facts.strategy == FSDP:
        return [for_room.UNIT_FOR_EACH_LAYER()]
    raised, above_zero = [], []
    for key in (config_keys.MAX_LIVE, config_keys.MAX_REUSE):
        name, present = key.removeprefix(config_keys.ZERO), facts.config.count(key) if facts.config else None
        if present and present > int(config_keys.DEFAULTS[key]):
            raised.append(f"{name} from {scientific(present)}")
        if present != 0:
            above_zero.append(name)
    if raised:
        return [for_room.DEFAULT_GATHERING_LIMITS(limits=" and ".join(raised))]
    # With no reuse, nothing is kept for the limit on live weights to bound.
    if config_keys.MAX_REUSE.removeprefix(config_keys.ZERO) in above_zero:
        return [for_room.NO_GATHERED_WEIGHTS_KEPT(limits=" and ".join(above_zero))]
    if prefetch := facts.config and facts.config.count(config_keys.PREFETCH):
        return [for_room.SMALLER_PREFETCH(present=prefetch), for_room.SPLIT_LARGEST_MODULE()]
    return [for_room.SPLIT_LARGEST_MODULE()]


def for_growth(growth: Growth) -> list[Fix]:
    if growth.keeper:
        return keepers.fixes(growth.keeper, growth.sites[0].place if growth.sites else None)
    if growth.whole_graphs:
        return [for_room.EVALUATE_WITHOUT_GRAPHS()]
    return [for_room.FIND_THE_KEEPER(site=growth.sites[0].place if growth.sites else None)]


def for_fragmentation(facts: JobFacts, old_torch: bool = False) -> list[Fix]:
    if facts.expandable_segments:
        return [for_room.STEADY_SHAPES(), for_room.FEWER_STREAMS()]
    expandable = for_room.UPGRADE_FOR_EXPANDABLE_SEGMENTS if old_torch else for_room.EXPANDABLE_SEGMENTS
    return [expandable(), for_logs.LIMIT_SPLITTING(), for_room.STEADY_SHAPES()]


def for_missing_history(contents: Contents) -> Fix:
    return for_evidence.PROFILE_MEMORY() if contents.operators else for_evidence.RECORD_HISTORY()


def for_old_offload(facts: JobFacts) -> list[Fix]:
    """Returns an upgrade where that makes offload's copies asynchronous, as 0.14.1, 0.15.4 and 0.16.3 did."""
    installed = release(facts.deepspeed_version)
    if installed and installed < (0, 16, 3) and facts.offload_optimizer:
        return [for_speed.UPGRADE_FOR_COPIES(version=facts.deepspeed_version)]
    return []
