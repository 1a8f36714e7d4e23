"""Advice on a plain training loop."""

import gc
import os
import shlex
import subprocess
import sys
import weakref
from pathlib import Path
from tempfile import mkdtemp

import click
import torch
import torchmetrics
from accelerate import Accelerator
from IPython.core.interactiveshell import InteractiveShell
from safetensors.torch import load_file, save_file
from torch.autograd.graph import save_on_cpu
from torch.profiler import profile, schedule
from torch.utils.data import DataLoader

from tests.applied.trials.harness import NO_MODEL, trial
from tests.applied.trials.jobs import (
    PLAIN,
    ROUGHLY_THE_SAME,
    FrozenEmbeddings,
    Job,
    PatchAttention,
    assert_recomputes_and_resumes,
    build,
    saved_for_backward,
    unchanged,
)
from tracekit.cli import main as tracekit

# This traces and partitions a model as the default backend does, and spares the minutes that its C++ takes to build.
_WITHOUT_KERNELS = "aot_eager_decomp_partition"


@trial(PLAIN, "checkpointing")
def checkpointing(kind, importing, call):
    job, checkpoint = Job(kind), importing.run()["checkpoint"]
    job.model.call = lambda layer, x: call.run(checkpoint=checkpoint, layer=layer, x=x)
    assert_recomputes_and_resumes(job)


@trial(PLAIN, "fused-optimizer", "fuse-the-optimizer")
def optimizer_arguments(kind, *arguments):
    for argument in arguments:
        Job(kind, **argument.keywords()).assert_trains_and_resumes()


@trial(PLAIN, "no-grad", "no-grad-if-not-trained", "evaluate-without-graphs")
def evaluating_between_steps(kind, no_grad, *keeping):
    job = Job(kind)

    def evaluate():
        job.optimizer.zero_grad()
        with no_grad.run():
            loss = job.loss(9)
        assert loss.grad_fn is None
        assert all(isinstance(line.run(loss=loss), float) for line in keeping)

    job.after_step = evaluate
    job.assert_trains_and_resumes()


@trial(PLAIN, "keep-small-results")
def keeping_results(kind, detaching):
    job, kept = Job(kind), []

    def backward(step):
        loss = job.loss(step)
        kept.append(eval(f"loss{detaching.take()}"))
        loss.backward()

    job.backward = backward
    job.assert_trains_and_resumes()
    assert [result.grad_fn for result in kept] == [None] * len(kept)


@trial(PLAIN, "cut-the-retained-graph")
def dropping_an_argument(kind, retaining):
    """The job with the argument is the changed one here, since it must train as the job without it does."""
    job = Job(kind)
    job.backward = lambda step: job.loss(step).backward(**retaining.keywords())
    job.assert_trains_and_resumes()


@trial(PLAIN, "read-once")
def reading_together(kind, reading):
    job = Job(kind)

    def after_step():
        norms = [weight.norm() for weight in job.model.parameters()]
        assert reading.run(values=norms) == [norm.item() for norm in norms]
        job.optimizer.zero_grad()

    job.after_step = after_step
    job.assert_trains_and_resumes()


@trial(PLAIN, "room-for-saving")
def dropping_gradients(kind, dropping):
    job = Job(kind)
    job.after_step = lambda: dropping.run(optimizer=job.optimizer)
    job.assert_trains_and_resumes()
    assert all(weight.grad is None for weight in job.model.parameters())


@trial((FrozenEmbeddings, PatchAttention), "no-attention-weights")
def attention_without_weights(kind, argument):
    job = Job(kind)
    for layer in job.model.layers:
        layer.arguments = argument.keywords()
    with profile() as profiler:
        job.assert_trains_and_resumes()
    assert any("scaled_dot_product" in event.name for event in profiler.events())


def _resume_from_a_file(kind, read):
    job, path = Job(kind), Path(mkdtemp(dir=".")) / "checkpoint"
    load = job.load
    job.load = lambda checkpoint: load(read(checkpoint, path))
    job.assert_trains_and_resumes()


@trial(PLAIN, "load-to-the-host", "keep-off-other-gpus")
def loading(kind, line):
    def read(checkpoint, path):
        torch.save(checkpoint, path)
        return line.run(path) if "(" in line.text else torch.load(path, **line.keywords())

    _resume_from_a_file(kind, read)


@trial(PLAIN, "load-safetensors-to-the-host")
def loading_safetensors(kind, call):
    def read(checkpoint, path):
        save_file(checkpoint["model"], path)
        return checkpoint | {"model": call.run(path, load_file=load_file)}

    _resume_from_a_file(kind, read)


@trial(PLAIN, "release-trials", "IPython: release-trials", "pause-together")
def releasing_a_model(kind, *lines):
    *magics, collecting = lines
    shell = InteractiveShell.instance()
    shell.user_ns["model"] = build(kind)
    shell.run_cell("model.cycle = [model]")
    is_alive = weakref.ref(shell.user_ns["model"])
    if magics:
        shell.run_cell("model", store_history=True)  # A notebook keeps what a cell has shown.
    for cell in [magic.take() for magic in magics] or ["del model"]:
        shell.run_cell(cell, store_history=True).raise_error()
    collecting.run(gc=gc)
    assert is_alive() is None
    Job(kind).assert_trains_and_resumes()


@trial(PLAIN, "pin-activations")
def offloading_activations(kind, context):
    job = Job(kind)

    def loss(step):
        with context.run(save_on_cpu=save_on_cpu):
            return job.model.loss(step)

    job.loss = loss
    job.assert_trains_and_resumes()


@trial(PLAIN, "unpin", "use-workers")
def loader_arguments(kind, argument):
    job = Job(kind)
    inputs = job.model.inputs
    job.model.inputs = lambda step: next(iter(DataLoader([inputs(step)], batch_size=None, **argument.keywords())))
    job.assert_trains_and_resumes()


@trial(PLAIN, "set-batch", "deepspeed: set-batch", "accelerate: set-batch")
def smaller_batches(kind, size, *accumulating):
    """The passes of a step must add up to the gradient of the whole batch."""
    model, whole = build(kind), build(kind)
    samples = torch.cat([model.inputs(step) for step in range(4)])[:8]
    loader = DataLoader(samples, **size.keywords())
    accelerator = Accelerator(**(accumulating[0].keywords() if accumulating else {}))
    for batch in loader:
        loss = model(batch).square().mean()
        accelerator.backward(loss if accumulating else loss / len(loader))
    whole(samples).square().mean().backward()
    torch.testing.assert_close(model.last.weight.grad, whole.last.weight.grad)


@trial(NO_MODEL, "fuse-attention")
def fused_attention(_, call):
    query, key, value = torch.randn(3, 2, 4, 8, 16)
    written_out = (query @ key.mT / query.shape[-1] ** 0.5).softmax(-1) @ value
    torch.testing.assert_close(call.run(query=query, key=key, value=value), written_out)


@trial(NO_MODEL, "more-cores", "deepspeed: more-cores", "deepspeed: equal-cores")
def threads(_, variable, *launching):
    for cores in ("1", "2"):
        environment = os.environ | dict.fromkeys(variable.variable(), cores)
        count = [sys.executable, "-c", "import torch; print(torch.get_num_threads())"]
        assert subprocess.check_output(count, env=environment, text=True).strip() == cores


@trial(PLAIN, "allow-tf32")
def narrower_products(kind, call):
    unchanged(kind)
    call.run()
    try:
        Job(kind).assert_trains_and_resumes(ROUGHLY_THE_SAME)
    finally:
        torch.set_float32_matmul_precision("highest")


@trial(PLAIN, "fewer-launches", "CUDA graphs: fewer-graphs")
def compiling(kind, line):
    torch.compiler.reset()
    job = Job(kind)
    line.run(model=job.model) if "(" in line.text else job.model.compile(**line.keywords())
    with torch.compiler.set_stance(force_backend=_WITHOUT_KERNELS):
        job.assert_trains_and_resumes()
        assert "Compiled" in job.model(job.model.inputs(0)).grad_fn.name()


@trial(PLAIN, "torch.compile: checkpointing")
def recomputing_when_compiled(kind, importing, assignment):
    def compiled():
        torch.compiler.reset()
        job = Job(kind)
        job.model.compile(backend=_WITHOUT_KERNELS)
        return job

    before = saved_for_backward(compiled())
    importing.run()
    with torch._functorch.config.patch(activation_memory_budget=1.0):  # This undoes the assignment afterwards.
        assignment.run()
        job = compiled()
        assert saved_for_backward(job) < before
        job.assert_trains_and_resumes()


@trial(PLAIN, "profile-memory", "record-more-steps", "record-alike", "record-without-stacks", "look-for-hooks")
def profiling(kind, line):
    if line.text.startswith("torch."):
        profiler = line.run()
    elif "(" in line.text:
        profiler = profile(schedule=line.run(schedule=schedule))
    else:
        profiler = profile(**line.keywords())
    job = Job(kind)
    job.after_step = lambda: (job.optimizer.zero_grad(), profiler.step())
    with profiler:
        job.assert_trains_and_resumes()
    assert any(event.cpu_memory_usage for event in profiler.events()) == ("memory" in line.text)


@trial(
    (torchmetrics.classification.BinaryAUROC, torchmetrics.classification.BinaryAveragePrecision), "bound-the-metric"
)
def bounding_a_metric(metric, argument):
    exact, bounded, sizes = metric(), metric(**argument.keywords()), set()
    for _ in range(3):
        scores = torch.rand(1000)
        for one in (exact, bounded):
            one.update(scores, torch.bernoulli(scores).long() if one is exact else exact.target[-1])
        sizes.add(sum(state.numel() for state in bounded.metric_state.values()))
    assert len(sizes) == 1
    assert abs(bounded.compute() - exact.compute()) < 0.01


@trial(
    NO_MODEL,
    "record-history",
    "record-the-failure",
    "record-from-the-start",
    "record-the-peak",
    "record-snapshots",
    "look-at-nodes",
    "trace-both-speeds",
    "plan-the-job",
    "fewer-gathers",
)
def tracekits_own_commands(_, command):
    """tests/cli/ and tests/record/ run the commands. This checks that they take these words."""
    _, name, *arguments = shlex.split(command.take())
    context = click.Context(tracekit)
    tracekit.get_command(context, name).make_parser(context).parse_args(arguments)
