"""Advice on DeepSpeed, on two ranks."""

import copy
import json
import logging
import shlex
from functools import reduce
from pathlib import Path
from tempfile import mkdtemp

import deepspeed
import pytest
import torch
from accelerate import Accelerator, DeepSpeedPlugin
from deepspeed.launcher.runner import parse_args
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

from tests.applied.trials import trainers
from tests.applied.trials.engines import OPTIMIZERS, EngineJob, assert_resumes, assert_trains, unchanged
from tests.applied.trials.harness import NO_MODEL, trial
from tests.applied.trials.hub_models import DECODERS, frozen_llama, gpt2, llama
from tests.applied.trials.jobs import ROUGHLY_THE_SAME, SAME, Convolutional, build
from tests.applied.trials.ranks import on_all_ranks, own_state

MODELS = (Convolutional, frozen_llama)
CPU = {"device": "cpu"}
_OUTSIDE_THE_ZERO_BLOCK = (
    "zero_",
    "train_",
    "gradient_",
    "bf16",
    "activation_checkpointing",
    "wall_clock_breakdown",
    "log_level",
)


def config_with(stage, outside=None, **zero):
    # The default bucket would take 2 GB of the host on each rank.
    zero = {"stage": stage, "reduce_bucket_size": 10_000, **zero}
    return {"train_micro_batch_size_per_gpu": 4, "zero_optimization": zero, **(outside or {})}


def path_of(key):
    """A fix may leave out the blocks that a key lies in."""
    if key == "pin_memory":
        key = f"offload_optimizer.{key}"
    return (key if key.startswith(_OUTSIDE_THE_ZERO_BLOCK) else f"zero_optimization.{key}").split(".")


def changed(config, *lines):
    config = copy.deepcopy(config)
    for key, value in (line.setting() for line in lines):
        *blocks, name = path_of(key)
        reduce(lambda block, inner: block.setdefault(inner, {}), blocks, config)[name] = value
    return config


def assert_in_force(job, *lines):
    """DeepSpeed ignores a key that it does not know, outside the ZeRO block."""
    config = job.engine._config
    known = vars(config) | {
        "zero_optimization": config.zero_config.model_dump(mode="json", by_alias=True, warnings=False),
        "bf16": config.bfloat16_config.model_dump(),
        "activation_checkpointing": vars(config.activation_checkpointing_config),
    }
    for key, value in (line.setting() for line in lines):
        assert reduce(dict.get, path_of(key), known) == value, key


def settings_trial(config, *fixes, before="AdamW", after="AdamW", within=SAME):
    """Tries fixes that are all settings, on a job with this config."""

    @trial(MODELS, *fixes)
    def settings(kind, *lines):
        lines = [line for line in lines if "=" not in line.text]
        job, reference = EngineJob(kind, changed(config, *lines), after), unchanged(kind, config, before)
        assert_in_force(job, *lines)
        assert_trains(job, reference, within)
        assert_resumes(job, reference, within)
        job.engine.destroy()
        deepspeed.utils.logger.setLevel(logging.WARNING)  # A config's log_level outlives its engine.


_ON_THE_HOST = {"before": "DeepSpeedCPUAdam", "after": "DeepSpeedCPUAdam"}
settings_trial(config_with(2, overlap_comm=True), "smaller-bucket", "one-bucket", "set-under-zero")
settings_trial(config_with(2), "overlap-collectives", "deepspeed: overlap-copies", "log-the-figures")
settings_trial(config_with(2), "no-cpu-checkpointing")
settings_trial(config_with(2), "half-in-deepspeed", within=ROUGHLY_THE_SAME)
settings_trial(
    config_with(3),
    "no-gathered-weights-kept",
    "default-gathering-limits",
    "restore-prefetch",
    "try-prefetch",
    "try-default-prefetch",
)
settings_trial(config_with(2, offload_optimizer=CPU), "deepspeed: optimizer-on-gpu", before="DeepSpeedCPUAdam")
settings_trial(config_with(2, offload_optimizer=CPU), "pin-offload", **_ON_THE_HOST)
settings_trial(
    config_with(2, offload_optimizer=CPU | {"pin_memory": True}),
    *("unpin-offload", "unpin-offload-for-room", "optimizer-off-the-host", "set-under-offload"),
    **_ON_THE_HOST,
)
settings_trial(config_with(3, offload_optimizer=CPU), "offload-weights", "offload-to-ram", **_ON_THE_HOST)
settings_trial(
    config_with(3, offload_optimizer=CPU, offload_param=CPU),
    *("weights-off-the-host", "weights-back-on-the-gpu"),
    **_ON_THE_HOST,
)


@trial(MODELS, "offload-optimizer", "adopt-offload")
def offloading(kind, *lines):
    """One model keeps its Adam and the other its SGD. Where no line is about that, the config builds the optimizer."""
    optimizer, outside = "SGD" if kind is Convolutional else "AdamW", {"zero_allow_untested_optimizer": True}
    if not any("zero_force" in line.text for line in lines):
        outside = {"optimizer": {"type": "AdamW", "params": {"lr": 0.01, "eps": 1e-4, "torch_adam": True}}}
    config = config_with(2, outside)
    job, reference = EngineJob(kind, changed(config, *lines), optimizer), unchanged(kind, config, optimizer)
    assert_in_force(job, *lines)
    assert_trains(job, reference)
    assert_resumes(job, reference)
    job.engine.destroy()


@trial(MODELS, "offload-optimizer")
def offloading_under_accelerate(kind, *lines):
    """Without the line on the optimizer, which a job whose config builds it does not get, SGD would become Adam."""
    with own_state():
        model, plugin = build(kind), DeepSpeedPlugin(hf_ds_config=changed(config_with(2), *lines))
        engine, _ = Accelerator(deepspeed_plugin=plugin).prepare(model, OPTIMIZERS["SGD"](model.parameters()))
        is_kept = isinstance(engine.basic_optimizer, torch.optim.SGD)
        assert is_kept == any("zero_force" in line.text for line in lines)
        engine.destroy()


@trial(MODELS, "set-batch-in-the-config")
def accumulating(kind, *lines):
    job = EngineJob(kind, changed(config_with(2), *lines))
    (_, size), (_, steps) = (line.setting() for line in lines)
    assert job.engine.train_batch_size() == size * steps * torch.distributed.get_world_size()
    job.train(range(steps))
    assert job.engine.global_steps == 1
    job.engine.destroy()


@trial(MODELS, "set-global-batch")
def doubling_the_global_batch(kind, line):
    (key, total), ranks = line.setting(), torch.distributed.get_world_size()
    config = config_with(2) | {key: total // 2, "gradient_accumulation_steps": 2}
    config["train_micro_batch_size_per_gpu"] = total // (2 * ranks)
    with pytest.raises(AssertionError, match=key):
        EngineJob(kind, config)
    job = EngineJob(kind, changed(config, line))
    assert job.engine.train_batch_size() == total
    job.engine.destroy()


@trial(DECODERS, "trainer: use-deepspeed")
def trainer_under_deepspeed(kind, argument):
    path = Path(on_all_ranks(mkdtemp(dir=".")), f"{torch.distributed.get_rank()}.json")
    path.write_text(
        json.dumps(config_with(2) | {"train_micro_batch_size_per_gpu": "auto", "gradient_clipping": "auto"})
    )
    (key,) = argument.keywords()
    with own_state():
        trainer = trainers.plain_trainer(kind, trainers.arguments(**{key: str(path)}, output_dir=str(path.parent)))
        trainer.train()
        assert (trainer.model_wrapped.zero_optimization_stage(), trainer.model_wrapped.global_steps) == (2, 4)


@trial(MODELS, "zero-stage-3")
def stage_3(kind, *lines):
    """The fix says that earlier checkpoints will not load. Only a job with Muon is told of reduce_scatter."""
    muon = {"optimizer": {"type": "Muon", "params": {"lr": 0.01, "torch_adam": True}}}
    config = config_with(2, muon if any("reduce_scatter" in line.text for line in lines) else None)
    job = EngineJob(kind, changed(config, *lines))
    assert_in_force(job, *lines)
    assert_trains(job, unchanged(kind, config), ROUGHLY_THE_SAME if "optimizer" in config else SAME)
    assert_resumes(job, unchanged(kind, changed(config, *lines)))
    job.engine.destroy()


@trial((llama, frozen_llama), "transformers: checkpointing")
def checkpointing_under_stage_3(kind, enabling, training):
    model, config = build(kind), config_with(3, stage3_param_persistence_threshold=0)
    enabling.run(model=model)
    training.run(model=model)
    job = EngineJob(kind, config, model=model)
    assert_trains(job, unchanged(kind, config))
    assert_resumes(job, unchanged(kind, config))
    job.engine.destroy()


@trial((Convolutional, gpt2), "build-sharded", "load-sharded")
def building_sharded(kind, context):
    """It draws other first weights, so only a checkpoint makes it the same job."""
    config = config_with(3)
    reference = unchanged(kind, config)
    with context.run(deepspeed=deepspeed, config=config):
        model = kind()
    assert all(weight.numel() == 0 for weight in model.parameters())
    job = EngineJob(kind, config, model=model)
    assert_resumes(job, reference)
    job.engine.destroy()


@trial(MODELS, "one-launcher", "read-in-the-loop")
def calls_beside_training(kind, *lines):
    *imports, call = lines
    names = imports[0].run() if imports else {"deepspeed": deepspeed}
    job, reference = EngineJob(kind, config_with(2)), unchanged(kind, config_with(2))
    assert_trains(job, reference)
    eval(call.take(), names)
    assert_resumes(job, reference)
    job.engine.destroy()


def _assert_whole(saved, job):
    names = [name for name, weight in job.model.named_parameters() if weight.requires_grad]
    for name, weight in zip(names, job.weights().values(), strict=True):
        torch.testing.assert_close(saved[name].float(), weight)


@trial(MODELS, "deepspeed: gather-to-the-host")
def saving_whole(kind, setting, saving):
    job, folder = EngineJob(kind, changed(config_with(3), setting)), on_all_ranks(mkdtemp(dir="."))
    assert_trains(job, unchanged(kind, config_with(3)))
    saving.run(engine=job.engine, folder=folder)
    torch.distributed.barrier()
    _assert_whole(torch.load(Path(folder, "pytorch_model.bin")), job)
    assert_resumes(job, unchanged(kind, config_with(3)))
    job.engine.destroy()


@trial(MODELS, "deepspeed: save-shards")
def saving_shards(kind, saving):
    job, folder = EngineJob(kind, config_with(3)), on_all_ranks(mkdtemp(dir="."))
    start, _, saved, end = reference = unchanged(kind, config_with(3))
    assert_trains(job, reference)
    saving.run(engine=job.engine, folder=folder)
    _assert_whole(get_fp32_state_dict_from_zero_checkpoint(folder), job)
    job.train(range(5, 7))
    assert_resumes(job, (start, folder, saved, end))
    job.engine.destroy()


@trial(DECODERS, "generate-sharded")
def generating_sharded(kind, argument):
    config = config_with(3) | {"train_micro_batch_size_per_gpu": "auto", "gradient_clipping": "auto"}
    folder = on_all_ranks(mkdtemp(dir="."))
    shorter = {"deepspeed": config, "output_dir": folder, "max_steps": 3}
    with own_state():
        earlier = trainers.grpo_trainer(kind, copy.deepcopy(shorter))
        earlier.train()
    with own_state():
        trainer = trainers.grpo_trainer(kind, shorter | argument.keywords())
        trainer.train(resume_from_checkpoint=f"{folder}/checkpoint-2")
        assert (trainer.model_wrapped.zero_optimization_stage(), trainer.model_wrapped.global_steps) == (3, 3)


@trial(NO_MODEL, "deepspeed: more-cores", "deepspeed: equal-cores", "deepspeed: check-the-link")
def launching(_, *lines):
    for line in (line for line in lines if line.text.startswith("deepspeed ")):
        assert parse_args([*shlex.split(line.take())[1:], "train.py"]).bind_cores_to_rank
