"""Real DeepSpeed, on two ranks of the CPU, takes the configs that tracekit writes."""

import pytest

from tests.applied.cases import MENDED, REFUSED, SPLIT_MODELS, resumed_cases, written_cases
from tests.applied.launch import require_libraries, run_cases
from tests.configs import with_zero, write
from tracekit.errors import TracekitError
from tracekit.evidence.job import JobFacts
from tracekit.fix_catalogue import for_room
from tracekit.frameworks import model_parallel

WRITTEN = written_cases()
RESUMED = resumed_cases()
# These are what the writer's own edits and notes are there to prevent.
CONTROLS = {
    "stage 3 alone": {"driver": "script", "config": with_zero(3), "optimizer": "AdamW"},
    "loader left alone": WRITTEN["micro-batch, own loader"].case | {"batch_size": 8},
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    require_libraries()
    cases = {name: written.case for name, written in WRITTEN.items()}
    cases |= {("resumed", name): case for name, (case, _) in RESUMED.items()} | CONTROLS
    cases |= {(name, "mended"): rejected.mended_case() for name, rejected in MENDED.items()}
    cases |= {name: rejected.case() for name, rejected in (MENDED | REFUSED | SPLIT_MODELS).items()}
    return dict(zip(cases, run_cases(list(cases.values()), tmp_path_factory.mktemp("applied")), strict=True))


def assert_trains_and_saves(result):
    assert result.get("error") is None
    assert (result["steps"], result["saved_whole"], result.get("trained")) == (1, True, True)


def part_like(whole, part):
    """Returns those keys of `whole` that `part` has, at every level."""
    if not (isinstance(part, dict) and isinstance(whole, dict)):
        return whole
    return {key: part_like(whole[key], value) for key, value in part.items()}


@pytest.mark.parametrize("name", WRITTEN)
def test_a_written_config_runs_a_step_of_the_same_global_batch_and_saves_weights(results, name):
    result, written = results[name], WRITTEN[name]
    assert_trains_and_saves(result)
    assert (result["global_batch"], result["micro_batches"]) == (written.global_batch, [written.micro_batch])
    assert part_like(result["zero"], written.zero) == written.zero


def test_accelerate_keeps_the_trainers_optimizer_under_offload(results):
    assert results["Trainer, offload"]["optimizer"] == "AdamW"


def test_stage_3_alone_saves_no_weights(results):
    assert (results["stage 3 alone"]["steps"], results["stage 3 alone"]["saved_whole"]) == (1, False)


def test_a_config_alone_does_not_resize_the_scripts_loader(results):
    result = results["loader left alone"]
    assert (result["micro_batches"], result["global_batch"]) == ([8], 8 * 4 * 2)


@pytest.mark.parametrize("name", MENDED)
def test_deepspeed_rejects_the_bare_change_and_runs_the_written_one(results, name):
    assert MENDED[name].complaint in results[name]["error"]
    assert_trains_and_saves(results[name, "mended"])


@pytest.mark.parametrize("name", REFUSED)
def test_deepspeed_rejects_what_tracekit_refuses_to_write(results, name):
    rejected = REFUSED[name]
    assert rejected.complaint in results[name]["error"]
    with pytest.raises(TracekitError):
        write(rejected.document, **rejected.change)


@pytest.mark.parametrize("name", SPLIT_MODELS)
def test_deepspeed_rejects_stage_3_for_a_split_model_and_it_is_not_advised(results, name):
    assert SPLIT_MODELS[name].complaint in results[name]["error"]
    framework = {"experts": model_parallel.EXPERTS, "pipeline": model_parallel.PIPELINE}[name]
    facts = JobFacts(frameworks=("deepspeed", framework.name), zero_stage=1)
    assert not for_room.ZERO_STAGE_3().applies_to(facts)
    assert "zero_stage" in framework.unmodelled_keys  # So `whatif` refuses the change, and writes nothing.


@pytest.mark.parametrize("name", RESUMED)
def test_a_written_config_resumes_an_earlier_checkpoint_or_says_that_it_cannot(results, name):
    _, is_warned_of = RESUMED[name]
    assert ("error" in results["resumed", name]) == is_warned_of, results["resumed", name]
