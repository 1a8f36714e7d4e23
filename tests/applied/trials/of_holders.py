"""Advice that names the user's own variable. Each trial has the fault, and sees that the line frees the memory."""

import gc
import sys
import warnings
import weakref

import torch
from IPython.core.interactiveshell import InteractiveShell

from tests.applied.trials.harness import NO_MODEL, trial
from tests.applied.trials.jobs import (
    PLAIN,
    Job,
    assert_recomputes_and_resumes,
    build,
    saved_for_backward,
    tokens,
)


@trial(PLAIN, "keep-detached-on-the-host")
def keeping_outputs(kind, detaching):
    model = build(kind)
    output = model(model.inputs(0))
    kept = eval(f"output{detaching.take()}")
    assert output.grad_fn is not None
    assert kept.grad_fn is None
    assert torch.equal(kept, output)


@trial(PLAIN, "checkpoint-the-loop", "checkpointed-pieces")
def checkpointing_a_loop(kind, importing, call):
    job, checkpoint = Job(kind), importing.run()["checkpoint"]
    job.model.call = lambda layer, x: call.run(checkpoint=checkpoint, stretch=layer, piece=layer, x=x)
    assert_recomputes_and_resumes(job)


@trial(PLAIN, "no-graph-of-gradients")
def dropping_the_graph_of_gradients(kind, creating):
    with_it, without_it = Job(kind), Job(kind)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of this very leak.
        with_it.loss(0).backward(**creating.keywords())
    without_it.backward(0)
    one, other = (job.model.last.weight.grad for job in (with_it, without_it))
    assert (one.grad_fn is None, other.grad_fn is None) == (False, True)
    assert torch.allclose(one, other)


@trial(PLAIN, "freeze", "freeze-the-rest")
def freezing_a_teacher(kind, freezing):
    teacher = Job(kind)
    assert saved_for_backward(teacher) > 0
    eval(f"model{freezing.take()}", {"model": teacher.model})
    assert saved_for_backward(teacher) == 0


@trial(NO_MODEL, "train-mode")
def leaving_eval_mode(_, training):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2, use_cache=False
    )
    job = Job(None, transformers.LlamaForCausalLM(config).eval())
    job.loss = lambda step: job.model(tokens(step), labels=tokens(step)).loss
    for module in job.model.modules():
        if hasattr(module, "gradient_checkpointing"):
            module.gradient_checkpointing = True
            module._gradient_checkpointing_func = lambda *call: torch.utils.checkpoint.checkpoint(
                *call, use_reentrant=False
            )
    in_eval_mode = saved_for_backward(job)
    training.run(it=job.model)
    assert saved_for_backward(job) < in_eval_mode / 2


@trial(PLAIN, "adafactor")
def a_leaner_optimizer(kind, building):
    def state_after_training(job):
        first = job.loss(0).item()
        job.train([0] * 5)
        assert job.loss(0).item() < first
        return sum(part.numel() for state in job.optimizer.state.values() for part in state.values())

    lean = Job(kind)
    lean.optimizer = building.run(model=lean.model)["optimizer"]
    assert state_after_training(lean) < state_after_training(Job(kind)) / 2


@trial(NO_MODEL, "sparse-gradients")
def sparse_gradients(_, argument):
    dense = torch.nn.Embedding(1000, 4)
    sparse = torch.nn.Embedding.from_pretrained(dense.weight.detach().clone(), freeze=False, **argument.keywords())
    for table in (dense, sparse):
        table(tokens(0)).square().sum().backward()
        torch.optim.SGD(table.parameters(), lr=0.1).step()
    assert sparse.weight.grad.is_sparse
    assert torch.allclose(sparse.weight, dense.weight, atol=1e-6)


@trial(PLAIN, "collect-garbage")
def collecting_a_cycle(kind, collecting):
    gc.disable()
    try:
        job = Job(kind)
        job.schedule = torch.optim.lr_scheduler.LambdaLR(job.optimizer, lambda step, job=job: 1)
        weight = weakref.ref(job.model.last.weight)
        del job
        assert weight() is not None
        collecting.run(gc=gc)
        assert weight() is None
    finally:
        gc.enable()


@trial(NO_MODEL, "forget-shown")
def forgetting_what_was_shown(_, *lines):
    shell = InteractiveShell.instance(colors="nocolor")
    shell.run_cell("import gc, torch, weakref\nmodel = torch.nn.Linear(2, 2)\nmodel", store_history=True)
    shell.run_cell("weight = weakref.ref(model.weight)\ndel model\ngc.collect();", store_history=True)
    assert shell.user_ns["weight"]() is not None
    for line in lines:
        assert shell.run_cell(line.take()).success
    assert shell.user_ns["weight"]() is None


@trial(NO_MODEL, "clear-the-last-error")
def clearing_the_last_error(_, collecting):
    shell = InteractiveShell.instance(colors="nocolor")
    cell = (
        "def fail():\n    global made\n    large = torch.zeros(9)\n    made = weakref.ref(large)\n    raise ValueError"
    )
    shell.run_cell(f"import sys, torch, weakref\n{cell}\nfail()", store_history=True)
    assert sys.last_traceback is not None
    assert shell.user_ns["made"]() is not None
    shell.run_cell("1 / 0", store_history=True)
    collecting.run(gc=gc)
    assert shell.user_ns["made"]() is None


@trial(NO_MODEL, "make-shapes-agree")
def ending_a_broadcast(_, reshaping):
    for flat, column in ((torch.ones(5), torch.ones(5, 1)), (torch.ones(2, 5), torch.ones(2, 1, 5))):
        assert (flat - column).shape != flat.shape
        assert (flat - reshaping.run(it=column, other=flat)).shape == flat.shape
