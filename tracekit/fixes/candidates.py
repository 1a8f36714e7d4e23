"""The candidate fixes for each kind of memory, best first.

A candidate carries its changes of settings where the predictor has a model of them. `by_settings.py` prices those, and
a job that cannot be predicted is offered the same candidates without figures. `now` is the job as the predictor sees
it, and lets a candidate name exact values. One whose preconditions fail is dropped later.
"""

from __future__ import annotations

from tracekit.evidence.capture import Contents
from tracekit.evidence.job import JobFacts
from tracekit.fix_catalogue import for_culprits, for_evidence, for_logs, for_room, for_speed
from tracekit.fix_catalogue.fix import Fix
from tracekit.frameworks.deepspeed import config_keys, sizing
from tracekit.frameworks.deepspeed.config import release
from tracekit.measured_device import MeasuredDevice
from tracekit.memory.labelled import Moment
from tracekit.memory.leaks import Growth
from tracekit.oom.from_holders import growing
from tracekit.scenario import Scenario
from tracekit.settings import ADAFACTOR, ADAMW, ADAMW_8BIT, NF4, SETTINGS, Changes, Times
from tracekit.vocabulary import categories, causes, optimizers, phases
from tracekit.vocabulary.activities import OUTSIDE_TRAINING, Activity
from tracekit.vocabulary.frameworks import DDP, DEEPSPEED, FSDP
from tracekit.whatif.dry_runs import USUAL_RANK
from tracekit.whatif.fused_loss import PATCHED_MODELS
from tracekit.whatif.host import GPUS_OF_A_MACHINE

# These thresholds are chosen, not measured.
# Weights that are this share of all memory leave nothing for an optimizer's offload to gain.
_ONLY_WEIGHTS_SHARE = 0.8
# An optimizer's scratch is worth a fix once it is this share of all memory.
_SCRATCH_SHARE = 0.05
# A bucket up to this many elements is too small to be worth a prediction.
_SMALL_BUCKET = 10_000_000

# A job's facts name these libraries in place of their optimizers.
_QUANTISED_OPTIMIZERS = ("bitsandbytes", "torchao")

_GATHERING_LIMITS = (config_keys.MAX_LIVE, config_keys.MAX_REUSE)
_ZERO_STAGE_3 = for_room.ZERO_STAGE_3({"zero_stage": 3})
_OFFLOAD_OPTIMIZER = for_room.OFFLOAD_OPTIMIZER({"offload_optimizer": True})
_OFFLOAD_WEIGHTS = for_room.OFFLOAD_WEIGHTS({"offload_param": True})


def to_price(facts: JobFacts, now: Scenario, largest_micro_batch: int | None, has_gathered: bool) -> list[Fix]:
    """Returns the candidates that the predictor can try, in the order of what they cost the user."""
    fixes = for_fragmentation(facts)
    if now.zero_stage and now.reduce_bucket_size > _SMALL_BUCKET:
        fixes += for_comm_buffers(facts, now.reduce_bucket_size, now.parameters)
    if now.zero_stage == 3 and has_gathered:
        fixes += for_gathered(facts, now)
    fixes += for_activations(facts, now, largest_micro_batch)
    fixes += fused_loss(facts, now)
    if now.framework == DEEPSPEED and now.world_size > 1:
        fixes.append(_ZERO_STAGE_3)
    # A sharded job has other ways to shrink its state that leave its updates as they are.
    if not now.sharding_stage:
        fixes += smaller_optimizers(facts, now)
    fixes += _offloads(now) + more_gpus(now)
    return [fix for fix in fixes if fix.changes]


def fused_loss(facts: JobFacts, now: Scenario) -> list[Fix]:
    """Returns Liger's loss, unless the model is known to be one that Liger leaves as it is."""
    is_left_alone = facts.model_config is not None and facts.model_config.model_type not in PATCHED_MODELS
    return [] if now.fused_loss or is_left_alone else [for_room.FUSED_LOSS({"fused_loss": True})]


def smaller_optimizers(facts: JobFacts, now: Scenario) -> list[Fix]:
    """Returns the optimizers with less state than the job's, if that is like Adam's and most weights are trained."""
    is_mostly_frozen = facts.adapters or now.frozen_bytes > now.parameters * now.weight_bytes
    has_two_moments = now.optimizer == ADAMW or (now.optimizer is None and facts.optimizer not in _QUANTISED_OPTIMIZERS)
    if is_mostly_frozen or not has_two_moments or optimizers.kind_of(facts.optimizer).state.usual <= 1:
        return []
    return [for_room.EIGHT_BIT_OPTIMIZER({"optimizer": ADAMW_8BIT}), for_room.ADAFACTOR({"optimizer": ADAFACTOR})]


def adapters(now: Scenario) -> list[tuple[Fix, ...]]:
    """Returns LoRA, and then LoRA on 4-bit weights, as far as the job lacks them. Each takes a dry run."""
    lora = () if now.lora_rank != 0 else (for_room.LORA({"lora_rank": USUAL_RANK}, rank=USUAL_RANK),)
    four_bits = () if now.quantization == NF4 else (*lora, for_room.FOUR_BIT_WEIGHTS({"quantization": NF4}))
    return [parts for parts in (lora, four_bits) if parts]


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
        bucket = device.buckets.elements if device.buckets else None
        parameters = device.expected_state.scenario.parameters if device.expected_state else None
        return for_comm_buffers(device.facts, bucket, parameters)
    if group == causes.GATHERED_PARAMETERS:
        return for_gathered(device.facts)
    return []


def _outside_training(group: str, moment: Moment) -> list[Fix]:
    """Returns the fixes for evaluation, generation, saving and loading, where training's own settings are of no use."""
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


def for_activations(facts: JobFacts, now: Scenario | None = None, largest: int | None = None) -> list[Fix]:
    """Returns checkpointing and a smaller batch. `largest` is the largest micro-batch that is predicted to fit."""
    checkpointing = for_room.CHECKPOINTING({"checkpointing": True})
    if now is None:
        return [checkpointing, _smaller_batch(facts)]
    divided = _divided_batch(now, largest)
    # Under ZeRO-3 each further micro-step gathers every weight again, which costs more than recomputing.
    return [checkpointing, *divided] if now.zero_stage == 3 else [*divided, checkpointing]


def _smaller_batch(facts: JobFacts) -> Fix:
    if facts.micro_batch == 1:
        return for_room.SHORTER_SEQUENCES()
    return for_room.SMALLER_MICRO_BATCH(present=facts.micro_batch)


def _divided_batch(now: Scenario, largest: int | None) -> list[Fix]:
    """Returns the smaller micro-batch with the accumulation that keeps the global batch, if there is one."""
    present, steps = now.micro_batch, now.gradient_accumulation_steps
    if present is None:
        return [for_room.HALVE_MICRO_BATCH({"micro_batch": Times(0.5), config_keys.ACCUMULATION: 2 * steps})]
    size = max((size for size in range(1, min(largest or 1, present - 1) + 1) if present % size == 0), default=0)
    if not size:
        return []
    factor = present // size
    changes: Changes = {"micro_batch": size, config_keys.ACCUMULATION: steps * factor}
    return [for_room.DIVIDE_MICRO_BATCH(changes, present=present, size=size, factor=factor)]


def for_large_tensors(facts: JobFacts, moment: Moment) -> list[Fix]:
    if moment.phase is None and moment.activity is Activity.TRAINING:  # A traceback may give no phase.
        return [_smaller_batch(facts)]
    if moment.phase not in (phases.FORWARD, phases.BACKWARD):
        return [for_room.CHECK_THE_SHAPE()]
    guess = for_room.FUSE_ATTENTION_IF_SCORES if moment.layer else for_room.CHUNK_LOSS_IF_LOGITS
    return [_smaller_batch(facts), guess()]


def for_model_state(facts: JobFacts, moment: Moment) -> list[Fix]:
    """Returns the fixes for weights, gradients and optimizer state, chosen by what fills the GPU at `moment`."""
    if facts.strategy == DEEPSPEED:
        return _for_deepspeed_state(facts, moment)
    if facts.strategy == FSDP:
        return [for_room.MORE_GPUS() if facts.optimizer_on_host else for_room.MORE_GPUS_OR_FSDP_OFFLOAD()]
    fixes = [for_room.SHARD_OR_OFFLOAD()]
    scratch = moment.of(categories.TEMPORARY)
    if moment.phase == phases.OPTIMIZER and scratch > _SCRATCH_SHARE * moment.size:
        fixes.insert(0, for_room.FUSED_OPTIMIZER(scratch=scratch))
    if facts.adapters:
        return [for_room.QUANTISE_FROZEN(), *fixes]
    return [*fixes, for_room.EIGHT_BIT_OPTIMIZER(), for_room.TRAIN_ADAPTERS()]


def _for_deepspeed_state(facts: JobFacts, moment: Moment) -> list[Fix]:
    is_only_weights = moment.of(categories.PARAMETER) > _ONLY_WEIGHTS_SHARE * moment.size
    if is_only_weights and moment.phase == phases.SETUP and facts.zero_stage == 3 and not facts.zero_init:
        return [for_room.BUILD_SHARDED()]
    fixes = []
    if not (is_only_weights and facts.adapters):
        fixes.append(_OFFLOAD_OPTIMIZER if facts.zero_stage else for_room.ADOPT_OFFLOAD())
    if facts.zero_stage == 3:
        fixes.append(_OFFLOAD_WEIGHTS)
    elif facts.world_size != 1:  # One rank has no other to share the weights with.
        fixes.append(_ZERO_STAGE_3)
    if facts.zero_stage:
        fixes.append(for_room.MORE_GPUS())
    return fixes


def _offloads(now: Scenario) -> list[Fix]:
    if now.fsdp:
        return [] if now.optimizer_on_host else [for_room.FSDP_OFFLOAD({"offload_optimizer": True})]
    if now.zero_stage:
        return [_OFFLOAD_OPTIMIZER, _OFFLOAD_WEIGHTS] if now.offload_optimizer else [_OFFLOAD_OPTIMIZER]
    bucket = sizing.small_bucket_elements(now.reduce_bucket_size, now.parameters)
    adopted: Changes = {"reduce_bucket_size": bucket, "offload_optimizer": True}
    return [
        for_room.ADOPT_OFFLOAD({"zero_stage": 2, **adopted}),
        for_room.ADOPT_FULL_OFFLOAD({"zero_stage": 3, **adopted, "offload_param": True}),
    ]


def more_gpus(now: Scenario) -> list[Fix]:
    if not now.sharding_stage:
        # A job that is not sharded yet is tried on the GPUs of one usual machine.
        ranks = max(GPUS_OF_A_MACHINE, now.world_size)
        bucket = sizing.small_bucket_elements(now.reduce_bucket_size, now.parameters)
        return [
            for_room.ADOPT_SHARDING({"zero_stage": 3, "world_size": ranks, "reduce_bucket_size": bucket}, count=ranks)
        ]
    if not now.world_size_known:
        return []
    return [for_room.SO_MANY_GPUS({"world_size": 2 * now.world_size}, count=2 * now.world_size)]


def for_comm_buffers(
    facts: JobFacts, elements: int | None, parameters: int | None = None, has_two_buckets: bool = False
) -> list[Fix]:
    """Returns the fixes for communication buffers. `elements` is the size of one bucket, if that is known."""
    if facts.strategy == FSDP:
        return [for_room.SMALLER_UNITS()]
    if facts.strategy == DDP or not (elements or facts.strategy):
        return [for_room.BUCKET_VIEWS()]
    elements = elements or (facts.config.reduce_bucket_size if facts.config else None)
    size = sizing.small_bucket_elements(elements, parameters)
    fixes = [for_room.SMALLER_BUCKET({"reduce_bucket_size": size}, present=elements, size=size)]
    if has_two_buckets or (facts.overlap_comm and facts.zero_stage != 3):
        fixes.append(for_room.ONE_BUCKET())
    return fixes


def for_host(facts: JobFacts) -> list[Fix]:
    fixes = []
    if facts.offload_param:
        fixes.append(for_room.WEIGHTS_OFF_THE_HOST())
    if facts.offload_optimizer:
        fixes.append(for_room.OPTIMIZER_OFF_THE_HOST())
    if facts.zero_stage == 3 and not facts.zero_init:
        fixes.append(for_room.LOAD_SHARDED())
    return [*fixes, for_room.MORE_RAM()]


def for_gathered(facts: JobFacts, now: Scenario | None = None) -> list[Fix]:
    """Returns the fixes for the full weights that ZeRO-3 or FSDP gathers from their shards."""
    if facts.strategy == FSDP:
        return [for_room.UNIT_FOR_EACH_LAYER()]
    if now is not None:
        return _shorter_reuse_distance(now.stage3_max_reuse_distance)
    live, reuse = (facts.config.count(key) if facts.config else None for key in _GATHERING_LIMITS)
    usual_live, usual_reuse = (int(config_keys.DEFAULTS[key]) for key in _GATHERING_LIMITS)
    raised = {
        "live": usual_live if live and live > usual_live else None,
        "reuse": usual_reuse if reuse and reuse > usual_reuse else None,
    }
    if any(raised.values()):
        return [for_room.DEFAULT_GATHERING_LIMITS(**raised)]
    # With a reuse distance of 0 no weights stay gathered, so lowering the limit on live weights would save nothing.
    if reuse != 0:
        return [for_room.NO_GATHERED_WEIGHTS_KEPT(live=None if live == 0 else 0, reuse=0)]
    if prefetch := facts.config and facts.config.count(config_keys.PREFETCH):
        return [for_room.SMALLER_PREFETCH(present=prefetch), for_room.SPLIT_LARGEST_MODULE()]
    return [for_room.SPLIT_LARGEST_MODULE()]


def _shorter_reuse_distance(present: int) -> list[Fix]:
    key = "stage3_max_reuse_distance"
    default = SETTINGS[key].default
    if present > default:
        return [for_room.DEFAULT_GATHERING_LIMITS({key: default})]
    return [for_room.NO_GATHERED_WEIGHTS_KEPT({key: 0})] if present else []


def for_growth(growth: Growth) -> list[Fix]:
    if growth.kept_by:
        return growing.fixes(growth.kept_by, growth.sites[0].place if growth.sites else None)
    if growth.whole_graphs:
        return [for_room.EVALUATE_WITHOUT_GRAPHS()]
    return [for_room.FIND_THE_KEEPER(site=growth.sites[0].place if growth.sites else None)]


def for_fragmentation(facts: JobFacts, old_torch: bool = False) -> list[Fix]:
    if facts.expandable_segments:
        return [for_room.STEADY_SHAPES(), for_room.FEWER_STREAMS()]
    expandable = for_room.UPGRADE_FOR_EXPANDABLE_SEGMENTS if old_torch else for_room.EXPANDABLE_SEGMENTS
    return [expandable({"expandable_segments": True}), for_logs.LIMIT_SPLITTING(), for_room.STEADY_SHAPES()]


def for_missing_history(contents: Contents) -> Fix:
    return for_evidence.PROFILE_MEMORY() if contents.operators else for_evidence.RECORD_HISTORY()


def for_old_offload(facts: JobFacts) -> list[Fix]:
    """Returns an upgrade where that makes offload's copies asynchronous, as 0.14.1, 0.15.4 and 0.16.3 did."""
    installed = release(facts.deepspeed_version)
    if installed and installed < (0, 16, 3) and facts.offload_optimizer:
        return [for_speed.UPGRADE_FOR_COPIES(version=facts.deepspeed_version)]
    return []
