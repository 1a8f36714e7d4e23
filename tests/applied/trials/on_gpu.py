"""Advice that only a GPU can take. These trials run where there is one."""

import os
import subprocess
import sys
from contextlib import contextmanager
from functools import cache

import torch
import torch.distributed as dist
from torch.distributed.fsdp import CPUOffloadPolicy, FullStateDictConfig, StateDictType, fully_shard
from torch.utils.data import DataLoader

from tests.applied.trials.harness import NO_MODEL, Line, trial
from tests.applied.trials.hub_models import DECODERS
from tests.applied.trials.jobs import ALL_TRAINED, PLAIN, ROUGHLY_THE_SAME, Job, build, tokens
from tests.applied.trials.sharded import ShardedJob, assert_saves_whole_and_trains_on, sharded_by_fsdp_1

# Tensor cores would round more than the checks allow for.
torch.backends.cudnn.allow_tf32 = False


@trial(PLAIN, "half-precision", "evaluate-in-16-bits")
def autocast(kind, context, *_):
    if "autocast" not in context.text:
        return  # Other vendors get no such line.
    job = Job(kind)

    def loss(step):
        with context.run():
            assert job.model(job.model.inputs(step).cuda()).dtype == torch.bfloat16
            return job.model.loss(step)

    job.loss = loss
    job.assert_trains_and_resumes(ROUGHLY_THE_SAME)


@trial(PLAIN, "empty-cache-first", "set-device-first", "set-device-if-own-ranks", "find-the-stops")
def calls_between_steps(kind, call):
    job = Job(kind)
    job.after_step = lambda: (job.optimizer.zero_grad(), call.run(local_rank=0))
    job.assert_trains_and_resumes()
    torch.cuda.set_sync_debug_mode("default")


def _pinning_loader(line, inputs):
    (batch,) = line.run(DataLoader=lambda **arguments: DataLoader([inputs], batch_size=None, **arguments))
    assert batch.is_pinned()
    return batch


@trial(PLAIN, "pin-tensors")
def pinning(kind, loader, pin, copying):
    job = Job(kind)
    inputs = job.model.inputs

    def pinned(step):
        batch = _pinning_loader(loader, inputs(step)) if step % 2 else pin.run(tensor=inputs(step))
        return batch.to("cuda", **copying.keywords())

    job.model.inputs = pinned
    job.assert_trains_and_resumes()


@trial(PLAIN, "copy-without-blocking", "overlap-copies", "deepspeed: overlap-copies")
def copying_without_blocking(kind, copying, *_):
    job = Job(kind)
    inputs = job.model.inputs
    job.model.inputs = lambda step: inputs(step).pin_memory().to("cuda", **copying.keywords())
    job.assert_trains_and_resumes()


@contextmanager
def _one_rank():
    dist.init_process_group("cpu:gloo,cuda:nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


@trial(ALL_TRAINED, "fsdp: pin-tensors")
def pinning_under_fsdp(kind, policy, loader):
    with _one_rank():
        model = build(kind)
        inputs = model.inputs
        model.inputs = lambda step: _pinning_loader(loader, inputs(step))
        fully_shard(model, offload_policy=policy.run(CPUOffloadPolicy=CPUOffloadPolicy))
        ShardedJob(kind, model).assert_trains_and_resumes()


@trial(ALL_TRAINED, "FSDP 1: gather-to-the-host")
def gathering_under_fsdp_1(kind, call):
    with _one_rank():
        job, config = sharded_by_fsdp_1(kind, build(kind)), call.run(FullStateDictConfig=FullStateDictConfig)

        def gather():
            with job.model.state_dict_type(job.model, StateDictType.FULL_STATE_DICT, config):
                return {name: weight.cpu() for name, weight in job.model.state_dict().items()}

        assert_saves_whole_and_trains_on(job, gather)


@trial(PLAIN, "share-a-pool")
def sharing_a_pool(kind, making, capturing):
    model, shared = build(kind).eval().requires_grad_(False), making.run()["shared"]
    batches = [model.inputs(0).cuda()[:size] for size in (4, 2)]
    expected, captured = [model(batch) for batch in batches], []
    for batch in batches:
        graph = torch.cuda.CUDAGraph()
        with capturing.run(graph=graph, shared=shared):
            captured.append((graph, model(batch)))
    assert {graph.pool() for graph, _ in captured} == {shared}
    for (graph, output), wanted in zip(captured[::-1], expected[::-1], strict=True):
        graph.replay()
        torch.testing.assert_close(output, wanted, atol=1e-4, rtol=1e-3)


@trial(DECODERS, "transformers: smaller-cache")
def offloading_the_cache(kind, call):
    model, prompts = build(kind).eval(), tokens(0).cuda()

    def generate(**arguments):
        return model.generate(prompts, max_new_tokens=4, do_sample=False, use_cache=True, **arguments)

    assert torch.equal(call.run(generate=generate), generate())


_UNDER_A_VARIABLE = """
import torch
from tests.applied.trials.jobs import PLAIN, Job
torch.backends.cudnn.allow_tf32 = False
for kind in PLAIN:
    Job(kind).assert_trains_and_resumes()
print(torch.cuda.memory._snapshot()["allocator_settings"])
torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
torch.distributed.all_reduce(torch.ones(1, device="cuda"))
torch.distributed.destroy_process_group()
"""
# Each is what a job prints once it has taken the variable in.
_SIGNS = {
    "expandable_segments": "'expandable_segments': True",
    "max_split_size_mb": f"'max_split_size': {512 << 20}",
    "NCCL_DEBUG": "NCCL INFO",
}


@cache
def _output_under(variable):
    environment = os.environ | Line(variable).variable()
    done = subprocess.run([sys.executable, "-c", _UNDER_A_VARIABLE], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-1000:]
    return done.stdout


@trial(
    NO_MODEL,
    "expandable-segments",
    "set-allocator",
    "upgrade-for-expandable-segments",
    "limit-splitting",
    "find-the-kernel",
    "check-the-network",
    "check-the-link",
    "deepspeed: check-the-link",
)
def variables_and_queries(_, *lines):
    """torch reads its variables once, so each gets a process of its own, which trains and resumes both models."""
    for line in lines:
        if line.text.startswith("nvidia-smi"):
            subprocess.run(line.take().split(), check=True, capture_output=True)
        elif line.text.startswith(("PYTORCH_", "CUDA_", "NCCL_")):
            output = _output_under(line.take())
            assert all(sign in output for word, sign in _SIGNS.items() if word in line.text), output[:1000]
