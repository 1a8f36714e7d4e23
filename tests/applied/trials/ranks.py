"""Joins two ranks on the CPU, in a way that DeepSpeed, accelerate and the Trainer all accept."""

import os
from contextlib import contextmanager

import deepspeed
import torch.distributed as dist
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState, GradientState
from transformers.integrations.deepspeed import unset_hf_deepspeed_config


def join_ranks(folder):
    # gloo serves the collectives, which saves compiling DeepSpeed's own over shared memory.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # With no accelerator, accelerate either ignores the other ranks or ignores DeepSpeed. This lets it have both.
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = (folder / "store").as_uri()
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False, init_method=store, rank=rank, world_size=ranks)


@contextmanager
def own_state():
    """Afterwards undoes what the Trainer and accelerate keep for the whole process."""
    environment = dict(os.environ)
    try:
        yield
    finally:
        unset_hf_deepspeed_config()
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        os.environ.clear()
        os.environ.update(environment)
        dist.barrier()


def on_all_ranks(value):
    """Returns the first rank's value, such as the name of a folder that they share."""
    values = [value]
    dist.broadcast_object_list(values)
    return values[0]
