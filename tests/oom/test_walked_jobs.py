"""Real recordings with holders. Each script has one planted fault, which gives the expected holder and fix."""

import pytest

import tracekit
from tests.builders import DEMO, FIXTURES, MIB
from tests.oom.jobs import Failure

CASES = {
    "running-metric": ("ssim_meter.sum.grad_fn", "without their graphs, at train.py:46: ssim_meter.update(score)"),
    "views": ("vectors[*]", "a copy of each slice, at train.py:28"),
    "retained-graph": ("state[1].grad_fn", "drop retain_graph=True"),
    "cycle": ("(garbage Experiment).model.parameters()[*]", "gc.collect()"),
    "zero3": ("history['outputs'][*]", "keep history['outputs'] off the GPU"),
    "lightning-metric": ("self.precision.target[*]", "thresholds=100"),
    "notebook-trials": ("Out[*].model.parameters()[*]", "%reset -f out"),
    "resident-dataset": ("spectrograms", "keep spectrograms on the host"),
    "distillation": ("teacher.parameters()[*]", "freeze teacher"),
    "adam-state": ("model.parameters()[*]", "LoRA"),
    "eval-mode": ("model.parameters()[*]", "model.train()"),
    "int8-adapters": ("model.buffers()[*]", "activation checkpointing"),
    "broadcast": ("features", "prediction.reshape_as(target)"),
    "duplicate-search": ("embeddings", "in pieces"),
}
REQUESTS = {"broadcast": [65536, 65536], "duplicate-search": [60000, 60000]}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_holder_and_the_first_fix(name):
    holder, fix = CASES[name]
    failure = Failure(tracekit.analyze(DEMO if name == "running-metric" else FIXTURES / f"walked-{name}"))
    holders, live = failure.oom["holders"], failure.oom["live_bytes"]
    assert holder in [one["path"] for one in holders[:4]]
    assert fix in failure.first_fix
    assert not failure.oom["inferred"]
    assert sum(one["bytes"] for one in holders) == live
    # What no Python object has is cuBLAS's workspaces, and the gradients that backward is passing on.
    unnamed = sum(one["bytes"] for one in holders if one["path"] is None)
    assert unnamed <= max(0.1 * live, 100 * MIB)
    assert name not in REQUESTS or failure.oom["request_shape"] == REQUESTS[name]


@pytest.mark.slow
def test_the_cheap_cures_come_before_deepspeed_and_promise_nothing():
    fixes = Failure(tracekit.analyze(FIXTURES / "walked-adam-state")).oom["fixes"]
    words = ("LoRA", "DeepSpeed")
    positions = [next(index for index, fix in enumerate(fixes) if word in fix["fix"]) for word in words]
    assert positions == sorted(positions)
    assert fixes[positions[0]]["fits"] is None
    assert not [fix for fix in fixes if "8-bit" in fix["fix"] or "Adafactor" in fix["fix"]]


# These are the peaks of the same model, trained with each on an H200. The failed job's cap is 8 GiB.
@pytest.mark.parametrize(("optimizer", "measured"), [("adafactor", 9_983_421_274), ("adamw_8bit", 11_705_997_854)])
def test_a_smaller_optimizer_that_would_fail_too_is_predicted_to(optimizer, measured):
    prediction = tracekit.analyze(FIXTURES / "walked-adam-state").whatif(optimizer=optimizer)
    assert prediction.peak_bytes == pytest.approx(measured, rel=0.03)
    assert prediction.fits is False
