"""Recordings of tests/failing_jobs/ that name no holders, so that each verdict is a guess or rests on the stacks."""

import pytest

import tracekit
from tests.builders import FIXTURES
from tests.oom.scenes import Failure

CASES = {
    "denoiser-with-average": ("training", "optimizer_scratch", "fused=True"),
    "distillation": ("training", None, "activation checkpointing"),
    "duplicate-search": ("evaluation", None, "in pieces, some of its rows at a time, at duplicate_search.py:12"),
    "int8-adapters": ("training", None, "activation checkpointing"),
    "latent-sampling": ("evaluation", None, "vae.enable_slicing()"),
    "lightning-metric": ("evaluation", "kept_outputs", "stop keeping the results"),
    "notebook-trials": ("training", "stale_model", "%reset -f out"),
    "perceptual-hooks": ("training", "kept_outputs", "empty the list"),
    "policy-rollout": (
        "evaluation",
        "unused_graph",
        "if no gradient has to pass through the call at policy_rollout.py:29",
    ),
    "replay-buffer": ("training", "kept_outputs", "replay_buffer.py:15"),
    "resident-dataset": ("training", None, "what is kept from resident_dataset.py:8"),
    "segmentation": ("training", None, "activation checkpointing"),
}


def failure_of(name):
    return Failure(tracekit.analyze(FIXTURES / f"failing-{name}"))


@pytest.mark.parametrize("name", CASES)
def test_the_activity_the_culprit_and_the_first_fix(name):
    during, culprit, fix = CASES[name]
    failure = failure_of(name)
    assert failure.blame == (during, culprit)
    assert fix in failure.first_fix
    assert sum(failure.oom["by_category"].values()) == failure.oom["live_bytes"]


@pytest.mark.parametrize(
    ("name", "roles"),
    [
        ("denoiser-with-average", ["trained", "averaged"]),
        ("replay-buffer", ["trained", "frozen"]),
        ("notebook-trials", ["stale", "stale", "unknown"]),
        ("int8-adapters", ["unknown"]),
    ],
)
def test_the_models(name, roles):
    assert [model["role"] for model in failure_of(name).device["models"]] == roles


@pytest.mark.parametrize("name", ["segmentation", "notebook-trials"])
def test_no_fit_is_promised_where_the_fix_did_less_than_the_capture_suggests(name):
    assert {fix["fits"] for fix in failure_of(name).oom["fixes"]} == {None}


def test_whatif_gives_the_fixes_that_analyze_gives():
    failure = failure_of("denoiser-with-average")
    with_figures = [fix for fix in failure.oom["fixes"] if fix["peak_bytes"]]
    assert failure.analysis.whatif().to_dict()["fixes"][:2] == with_figures


def test_no_grad_for_what_may_be_a_teacher_is_conditional_and_not_first():
    second = failure_of("distillation").oom["fixes"][1]["fix"]
    assert second.startswith("if no gradient has to pass through the call at distillation.py:15")


def test_the_recorders_count_of_weights_gives_their_width():
    """The job ran with its first fix, and peaked at this many bytes."""
    assert failure_of("denoiser-with-average").oom["fixes"][0]["peak_bytes"] == pytest.approx(4_962_889_184, rel=0.02)
