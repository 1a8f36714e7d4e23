"""Advice on DistributedDataParallel and FSDP, on two ranks."""

import os
from functools import partial
from tempfile import mkdtemp
from unittest import mock

import pytest
import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from accelerate.utils import fsdp2_prepare_model
from torch.distributed import checkpoint, fsdp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, get_state_dict
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

from tests.applied.trials.harness import NO_MODEL, Line, trial
from tests.applied.trials.hub_models import DECODERS, gpt2, llama
from tests.applied.trials.jobs import (
    AFTER_IT,
    ALL_TRAINED,
    BEFORE_THE_CHECKPOINT,
    PLAIN,
    ROUGHLY_THE_SAME,
    Job,
    assert_moved_alike,
    build,
    unchanged,
)
from tests.applied.trials.ranks import on_all_ranks, own_state
from tests.applied.trials.sharded import ShardedJob, assert_saves_whole_and_trains_on, sharded_by_fsdp_1
from tests.applied.trials.trainers import arguments


def _replicated(kind, **arguments):
    job = Job(kind)
    wrapper = DistributedDataParallel(job.model, **arguments)
    job.loss = lambda step: job.model.loss(step, wrapper)
    return job, wrapper


@trial(PLAIN, "bucket-views")
def bucket_views(kind, argument):
    job, _ = _replicated(kind, **argument.keywords())
    job.assert_trains_and_resumes()


@trial(PLAIN, "ddp: fewer-reductions")
def accumulating(kind, context):
    job, wrapper = _replicated(kind)

    def backward(step):
        with context.run(model=wrapper):
            (job.loss(step) / 2).backward()
        (job.loss(step) / 2).backward()

    job.backward = backward
    job.assert_trains_and_resumes()


def _sharded(kind, **arguments):
    return ShardedJob(kind, fsdp.fully_shard(build(kind), **arguments))


@trial(ALL_TRAINED, "FSDP 2: unit-for-each-layer")
def units(kind, call):
    model = build(kind)
    for layer in model.layers:
        assert isinstance(call.run(fully_shard=fsdp.fully_shard, layer=layer), fsdp.FSDPModule)
    ShardedJob(kind, fsdp.fully_shard(model)).assert_trains_and_resumes()


@trial(ALL_TRAINED, "half-in-fsdp")
def precision(kind, argument):
    _sharded(kind, mp_policy=fsdp.MixedPrecisionPolicy(**argument.keywords())).assert_trains_and_resumes(
        ROUGHLY_THE_SAME
    )
    assert fsdp.MixedPrecision(**argument.keywords()).param_dtype == torch.bfloat16


@trial(ALL_TRAINED, "gather-to-the-host")
def gathering(kind, call):
    job, options = _sharded(kind), call.run(StateDictOptions=StateDictOptions)
    assert_saves_whole_and_trains_on(job, lambda: get_model_state_dict(job.model, options=options))


@trial(ALL_TRAINED, "move-each-to-the-host")
def gathering_each(kind, call):
    job = _sharded(kind)
    assert_saves_whole_and_trains_on(
        job, lambda: {name: call.run(tensor=tensor) for name, tensor in job.model.state_dict().items()}
    )


@trial(ALL_TRAINED, "save-shards")
def saving_shards(kind, importing):
    job, folder, (_, _, saved, end) = _sharded(kind), on_all_ranks(mkdtemp(dir=".")), unchanged(kind)
    job.train(BEFORE_THE_CHECKPOINT)
    state = dict(enumerate(get_state_dict(job.model, job.optimizer)))
    importing.run()["save"](state, checkpoint_id=folder)
    job.train(range(5, 7))
    checkpoint.load(state, checkpoint_id=folder)  # The state's tensors are the job's own.
    assert_moved_alike(saved, end, job.train(AFTER_IT))


@trial(ALL_TRAINED, "FSDP 1: unit-for-each-layer")
def units_of_fsdp_1(kind, argument):
    model = build(kind)
    names = {"ModuleWrapPolicy": ModuleWrapPolicy, "YourLayer": type(model.layers[0])}
    job = sharded_by_fsdp_1(kind, model, **argument.keywords(**names))
    assert all(isinstance(layer, fsdp.FullyShardedDataParallel) for layer in model.layers)
    job.assert_trains_and_resumes()


@trial(DECODERS, "trainer: unit-for-each-layer")
def trainers_units(kind, switch, options):
    """On a CPU the Trainer does not apply FSDP, so its settings go to accelerate's own code for that."""
    model = build(kind)
    layers = {llama: "model.layers", gpt2: "transformer.h"}[kind]
    text = options.take().replace("YourLayer", type(model.get_submodule(layers)[0]).__name__)
    with own_state():
        args = arguments(**switch.keywords(), **Line(text).keywords())
        accelerator = Accelerator()
        accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(**args.fsdp_plugin_args)
        model = fsdp2_prepare_model(accelerator, model)
        assert all(isinstance(layer, fsdp.FSDPModule) for layer in model.get_submodule(layers))
        ShardedJob(kind, model).assert_trains_and_resumes()


@trial(NO_MODEL, "check-each-collective")
def checked_collectives(_, variable):
    name, value = variable.take().split("=")
    with mock.patch.dict(os.environ, {name: value}):
        torch.distributed.set_debug_level_from_env()
        group = torch.distributed.new_group(backend="gloo")
    torch.distributed.set_debug_level_from_env()
    call = torch.distributed.all_reduce if torch.distributed.get_rank() else partial(torch.distributed.broadcast, src=0)
    with pytest.raises(RuntimeError, match="mismatch between collectives"):
        call(torch.ones(1), group=group)
