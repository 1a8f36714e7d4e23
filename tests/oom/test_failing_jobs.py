"""Recordings of tests/failing_jobs/ that name no holders, so that each verdict is a guess or rests on the stacks.

What is expected comes from each job's script, and from the change that first_fixes.patch makes to it. Where tracekit
falls short, one test holds it to saying nothing wrong, and the full aim is a strict xfail.
"""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest

import tracekit
from tests.builders import FIXTURES
from tests.oom.jobs import Failure

SCRIPTS = Path(__file__).parents[1] / "failing_jobs"


class Job(NamedTuple):
    during: str
    culprit: str | None  # None where the fault is none of the named culprits.
    roles: list[str]  # Those of the models alive at the failure, in the order that they were built.


JOBS = {
    "denoiser-with-average": Job("training", "optimizer_scratch", ["trained", "averaged"]),
    "distillation": Job("training", "unused_graph", ["frozen", "trained"]),
    "duplicate-search": Job("evaluation", None, ["frozen"]),
    "int8-adapters": Job("training", None, ["trained"]),
    "latent-sampling": Job("evaluation", None, ["frozen"]),
    "lightning-metric": Job("evaluation", "kept_outputs", ["trained"]),
    "notebook-trials": Job("training", "stale_model", ["stale", "stale", "trained"]),
    # The restorer has under 1% of the weights, so only the critic counts as a model.
    "perceptual-hooks": Job("training", "kept_outputs", ["frozen"]),
    "policy-rollout": Job("evaluation", "unused_graph", ["trained"]),
    "replay-buffer": Job("training", "kept_outputs", ["trained", "frozen"]),
    "resident-dataset": Job("training", None, ["trained"]),
    "segmentation": Job("training", None, ["trained"]),
}


class Cure(NamedTuple):
    code: str  # The patch adds this.
    advice: str  # A fix that asks for that change says this.
    at: str | None = None  # The fix names the script's line that has this.


# With its part of the patch, each of these jobs ran to its end. Segmentation still ran out of memory.
CURES = {
    "denoiser-with-average": Cure("fused=True", "fused=True"),
    "distillation": Cure("torch.no_grad()", "torch.no_grad()", at="teacher(images)"),
    "duplicate-search": Cure("embeddings.split(", "in pieces", at="cos_sim(embeddings, embeddings)"),
    "int8-adapters": Cure("checkpoint(layer, ", "checkpoint(layer, "),
    "latent-sampling": Cure("vae.enable_slicing()", "vae.enable_slicing()"),
    "lightning-metric": Cure("thresholds=100", "thresholds="),
    "notebook-trials": Cure("%reset -f out", "%reset -f out"),
    "perceptual-hooks": Cure("features.clear()", "empty the list"),
    "policy-rollout": Cure("torch.no_grad()", "torch.no_grad()", at="= agent(frames)"),
    "replay-buffer": Cure("state.cpu()", ".cpu()", at=".cuda() / 255"),
    "resident-dataset": Cure("spectrograms[indices].cuda()", "on the host", at="spectrograms = "),
}


@cache
def failure_of(name):
    return Failure(tracekit.analyze(FIXTURES / f"failing-{name}"))


def script_of(name):
    return SCRIPTS / f"{name.replace('-', '_')}.py"


def place_of(name, code):
    """Returns the first line of a job's script that has `code`, as tracekit names it."""
    script = script_of(name)
    number = next(number for number, line in enumerate(script.read_text().splitlines(), 1) if code in line)
    return f"{script.name}:{number}"


def added_by_the_patch(name):
    patch = (SCRIPTS / "first_fixes.patch").read_text()
    hunks = patch.partition(f"+++ b/{script_of(name).name}\n")[2].partition("\n--- a/")[0]
    return "\n".join(line for line in hunks.splitlines() if line.startswith("+"))


def asks_for_the_cure(name, fix):
    cure = CURES[name]
    return cure.advice in fix and (cure.at is None or place_of(name, cure.at) in fix)


def roles_of(name):
    return [model["role"] for model in failure_of(name).device["models"]]


def missed(reason):
    return pytest.mark.xfail(reason=reason, strict=True, raises=AssertionError)


def cases(names, misses):
    """Returns the names as parameters. Those in `misses` are expected to fail, each for its reason."""
    return [pytest.param(name, marks=[missed(misses[name])] if name in misses else []) for name in names]


@pytest.mark.slow
@pytest.mark.parametrize("name", JOBS)
def test_the_activity_is_right_and_no_wrong_culprit_is_blamed(name):
    oom = failure_of(name).oom
    assert oom["during"] == JOBS[name].during
    assert oom["culprit"] in (JOBS[name].culprit, None)
    assert sum(oom["by_category"].values()) == oom["live_bytes"]


FIRST_PASS = "it fails in its first forward pass, before a backward pass can show which model is trained"


@pytest.mark.parametrize("name", cases([name for name in JOBS if JOBS[name].culprit], {"distillation": FIRST_PASS}))
def test_the_culprit_is_found(name):
    assert failure_of(name).oom["culprit"] == JOBS[name].culprit


@pytest.mark.parametrize("name", JOBS)
def test_no_model_gets_a_wrong_role(name):
    for role, true_role in zip(roles_of(name), JOBS[name].roles, strict=True):
        assert role == true_role or (role == "unknown" and true_role in ("trained", "frozen"))


UNKNOWN_ROLES = {
    "distillation": FIRST_PASS,
    "duplicate-search": "a model is called frozen only beside a trained one",
    "int8-adapters": FIRST_PASS,
    "latent-sampling": "a model is called frozen only beside a trained one",
    "lightning-metric": "its weights are no larger than scalars' blocks, which are not matched with gradients",
    "notebook-trials": "the last trial fails in its first forward pass, before its model has gradients",
    "perceptual-hooks": "backward runs through the critic, as it does through the base under adapters",
    "policy-rollout": "it fails in its first rollout, before any backward pass",
    "resident-dataset": FIRST_PASS,
    "segmentation": FIRST_PASS,
}


@pytest.mark.parametrize("name", cases(JOBS, UNKNOWN_ROLES))
def test_each_model_gets_its_role(name):
    assert roles_of(name) == JOBS[name].roles


@pytest.mark.parametrize("name", CURES)
def test_each_cure_is_what_the_patch_does(name):
    assert CURES[name].code in added_by_the_patch(name)


MISSED_CURES = {
    "distillation": "no_grad() comes second, since it would do harm if the call were trained on",
    "lightning-metric": "without holders the metric is not recognised, and the advice is for any kept results",
    "resident-dataset": "without holders the line is named, but nothing shows that it makes a data set",
}


@pytest.mark.parametrize("name", cases(CURES, MISSED_CURES))
def test_the_first_fix_is_the_one_that_cured_the_job(name):
    assert asks_for_the_cure(name, failure_of(name).first_fix)


def test_no_grad_for_what_may_be_a_teacher_is_offered_on_a_condition():
    (fix,) = [fix["fix"] for fix in failure_of("distillation").oom["fixes"] if "no_grad" in fix["fix"]]
    assert asks_for_the_cure("distillation", fix)
    assert fix.startswith("if no gradient has to pass")


def test_a_metrics_results_are_at_least_told_to_leave_the_gpu():
    assert "stop keeping the results" in failure_of("lightning-metric").first_fix


def test_the_line_that_moves_a_data_set_is_at_least_named():
    assert place_of("resident-dataset", CURES["resident-dataset"].at) in failure_of("resident-dataset").first_fix


@missed("checkpointing comes first for any first forward pass that saves activations")
def test_the_first_fix_for_segmentation_is_not_the_checkpointing_that_it_still_failed_with():
    assert "checkpoint" not in failure_of("segmentation").first_fix


def test_segmentation_is_also_offered_a_smaller_batch():
    assert any("lower the micro-batch" in fix["fix"] for fix in failure_of("segmentation").oom["fixes"])


@pytest.mark.parametrize("name", ["segmentation", "notebook-trials"])
def test_no_fit_is_promised_where_the_fix_did_less_than_the_capture_suggests(name):
    assert {fix["fits"] for fix in failure_of(name).oom["fixes"]} == {None}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["denoiser-with-average", "notebook-trials", "replay-buffer"])
def test_whatif_starts_with_the_fixes_that_analyze_gives_figures_for(name):
    failure = failure_of(name)
    with_figures = [fix for fix in failure.oom["fixes"] if fix["peak_bytes"]]
    assert asks_for_the_cure(name, with_figures[0]["fix"])
    assert failure.analysis.whatif().to_dict()["fixes"][: len(with_figures)] == with_figures


def test_the_peak_with_a_fused_optimizer_is_predicted():
    measured = 4_962_889_184  # The job peaked at so many bytes with its part of the patch.
    assert failure_of("denoiser-with-average").oom["fixes"][0]["peak_bytes"] == pytest.approx(measured, rel=0.02)
