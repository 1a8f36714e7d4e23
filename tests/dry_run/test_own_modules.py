"""A user's own module, with sizes that can be worked out by hand."""

import copy
from itertools import pairwise

import polars as pl
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import tracekit
from tests.dry_run.models import LLAMA, Applying, notes_of, plan_of
from tracekit.units import GIB, MIB

FP32 = 4


def mean_square(output):
    return output.square().mean()


def similarities(features):
    return (features @ features.T).softmax(-1)


def test_the_step_holds_weights_gradients_two_moments_and_one_more_copy():
    weights = 4096 * 4096 * FP32
    held = plan_of(torch.relu, 1, 4096).to_dict()["by_category"]
    assert (held["parameter"], held["gradient"], held["temporary"]) == (weights, weights, weights)
    assert held["optimizer_state"] == pytest.approx(2 * weights, abs=512)


def test_blocks_have_their_module_shape_and_type():
    model = nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 16))
    blocks = tracekit.plan(model, inputs=torch.ones(5, 32), loss=mean_square).analysis.allocations
    made = blocks.filter(pl.col("operator") == "aten::gelu").select("module", "shape", "dtype").unique()
    assert made.rows() == [("1", "[5, 48]", "float32")]


def test_a_tied_weight_counts_once():
    model = nn.Sequential(nn.Linear(512, 512, bias=False), nn.Linear(512, 512, bias=False))
    model[1].weight = model[0].weight
    plan = tracekit.plan(model, inputs=torch.ones(2, 512), loss=mean_square)
    assert plan.to_dict()["by_category"]["parameter"] == 512 * 512 * FP32


@settings(max_examples=8)
@given(st.lists(st.integers(1, 300), min_size=2, max_size=4), st.integers(1, 500), st.integers(1, 3))
def test_bytes_are_conserved(widths, batch, passes):
    model = nn.Sequential(*(nn.Linear(*pair) for pair in pairwise(widths)))
    plan = tracekit.plan(
        model, inputs=torch.ones(batch, widths[0]), loss=mean_square, gradient_accumulation_steps=passes
    )
    held = plan.to_dict()["by_category"]
    assert sum(held.values()) == plan.peak_bytes
    assert held["parameter"] == pytest.approx(sum(one.numel() for one in model.parameters()) * FP32, abs=8)
    assert plan.to_dict()["reserved_bytes"] >= plan.peak_bytes


def test_the_module_the_inputs_and_the_random_numbers_are_left_as_they_were():
    model, inputs = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()).eval(), torch.ones(4, 8)
    calls = torch.zeros(())
    before, seed = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    tracekit.plan(model, inputs=inputs, loss=lambda output: output.mean() * calls.add_(1), precision="bf16")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not model.training
    assert [weight.grad for weight in model.parameters()] == [None] * 4
    assert (calls.item(), inputs.sum().item()) == (0, 32)
    assert torch.equal(torch.get_rng_state(), seed)


def test_torchs_own_kernels_are_back_after_a_dry_run_that_fails():
    with pytest.raises(tracekit.TracekitError, match="ZeroDivisionError"):
        plan_of(lambda features: 1 // 0, precision="mixed")
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.ones(2, dtype=torch.bfloat16).exp().dtype == torch.bfloat16  # A GPU's autocast widens this.


def test_the_callers_autograd_mode_does_not_reach_the_run():
    with torch.no_grad():
        inside = plan_of(torch.relu).peak_bytes
    assert inside == plan_of(torch.relu).peak_bytes


def test_a_weight_outside_the_module_is_refused_and_gets_no_gradient():
    head = nn.Linear(64, 10)
    with pytest.raises(tracekit.TracekitError, match="not one of the module's parameters"):
        plan_of(lambda features: head(features))
    assert head.weight.grad is None


def test_a_constant_outside_the_module_is_counted():
    table = torch.empty(MIB, 64, device="meta")
    with_table = plan_of(lambda features: features + table[:8]).peak_bytes
    assert with_table - plan_of(lambda features: features + 1).peak_bytes == pytest.approx(256 * MIB, abs=4096)


def test_a_tokenizers_output_serves_as_inputs():
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA))
    tokens = {name: torch.ones(2, 128, dtype=torch.long) for name in ("input_ids", "labels")}
    encoded = tracekit.plan(model, inputs=transformers.BatchEncoding(tokens))
    assert encoded.peak_bytes == tracekit.plan(model, inputs=tokens).peak_bytes


def test_another_micro_batch_is_really_run():
    assert plan_of(similarities, 8, 64, micro_batch=8192).peak_bytes == plan_of(similarities, 8192, 64).peak_bytes


def test_the_largest_batch_fits_where_memory_grows_with_its_square():
    plan = plan_of(similarities, 256, 64, capacity=3 * GIB)
    largest = plan.to_dict()["largest_micro_batch"]
    assert plan_of(similarities, largest, 64, capacity=3 * GIB).fits
    assert plan_of(similarities, 2 * largest, 64, capacity=3 * GIB).fits is False
    assert plan.analysis.whatif(micro_batch=2 * largest).fits is not True


def test_inputs_without_a_common_batch_cannot_be_resized():
    class Graph(Applying):
        def forward(self, nodes, edges):
            return super().forward(nodes[edges])

    with pytest.raises(tracekit.TracekitError, match="differ in their first dimension"):
        tracekit.plan(Graph(torch.relu), inputs=(torch.ones(4, 64), torch.zeros(9, dtype=torch.long)), micro_batch=8)


@pytest.mark.parametrize(
    ("function", "words", "fits"),
    [
        (lambda features: features[features > 0], "All are taken to be", True),
        (lambda features: features.topk(2).values, "spread evenly", True),
        (lambda features: features if features.isnan().any() else 2 * features, "reads a value", None),
    ],
)
def test_what_only_data_would_decide_is_stated_with_its_line(function, words, fits):
    plan = plan_of(function, gpu="L4")
    assert words in notes_of(plan)
    assert f"test_own_modules.py:{function.__code__.co_firstlineno}" in notes_of(plan)
    assert plan.fits is fits


def test_a_shape_that_has_no_bound_is_refused():
    with pytest.raises(tracekit.TracekitError, match="a shape depends on the data"):
        plan_of(torch.unique)


@pytest.mark.parametrize(
    ("model", "loss", "words"),
    [
        (nn.Linear(64, 64), None, "returns no loss"),
        (nn.GRU(64, 64), lambda output: output[0].mean(), "cuDNN"),
    ],
)
def test_no_fit_is_promised_where_the_real_job_needs_more(model, loss, words):
    plan = tracekit.plan(model, inputs=torch.ones(4, 64), loss=loss, gpu="L4")
    assert plan.fits is None
    assert words in notes_of(plan)


def test_no_fit_is_promised_if_weights_took_no_part():
    model = Applying(torch.relu)
    model.vision = nn.Linear(64, 64)
    plan = tracekit.plan(model, inputs=torch.ones(4, 64), gpu="L4")
    assert plan.fits is None
    assert "such as vision.weight" in notes_of(plan)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({}, "Give example inputs"),
        ({"inputs": [1, 2]}, "hold no tensor"),
        ({"inputs": torch.ones(2, 64), "sequence_length": 8}, "the example inputs decide this"),
        ({"inputs": torch.ones(2, 64), "attention": "eager"}, "only in a transformers model"),
        ({"inputs": torch.ones(2, 63)}, "the dry run stopped"),
    ],
)
def test_inputs_that_cannot_be_run_are_refused(arguments, words):
    with pytest.raises(tracekit.TracekitError, match=words):
        tracekit.plan(Applying(torch.relu), **arguments)
