"""Plans, and predictions that take a dry run, beside the same jobs trained on a GPU."""

import shutil

import pytest

import tracekit
from tests.builders import FIXTURES
from tests.dry_run.models import LLAMA, RUNS, notes_of, saved

# These ran under a release of transformers whose code for them needs other memory than the pinned one's.
OTHER_CODE = ("falcon-fsdp", "mamba2")
PLANNED = [name for name, run in RUNS.items() if "room" not in run and name not in OTHER_CODE]


def allowed_error(settings):
    return 0.05 if settings.keys() & {"zero_stage", "world_size", "quantization"} else 0.03


@pytest.mark.parametrize("name", PLANNED)
def test_a_plan_is_near_the_measured_peak(tmp_path, name):
    run = RUNS[name]
    plan = tracekit.plan(saved(tmp_path, run["config"]), **run["set"])
    assert plan.peak_bytes == pytest.approx(run["measured"]["peak_requested"], rel=allowed_error(run["set"]))


@pytest.mark.parametrize(
    ("recording", "settings", "name"),
    [
        ("llama-lora", {"lora_rank": 0}, "base"),
        ("llama-lora", {"quantization": "nf4"}, "nf4"),
        ("llama-lora", {"fsdp": True, "world_size": 4, "checkpointing": True}, "fsdp-lora"),
        ("llama-zero3-lora", {"lora_rank": 0}, "z3"),
        ("llama-zero3-lora", {"lora_rank": 0, "fused_loss": True}, "z3-fused"),
        ("llama-fsdp", {"fsdp": False, "world_size": 1}, "base"),
        ("llama-fsdp", {"lora_rank": 16, "checkpointing": True}, "fsdp-lora"),
        ("llama-fsdp", {"precision": "fp32", "micro_batch": 1, "sequence_length": 96}, "fsdp-fp32"),
    ],
)
def test_a_change_to_a_recording_is_near_the_job_that_ran_with_it(recording, settings, name):
    prediction = tracekit.analyze(FIXTURES / recording).whatif(gpu="L4", **settings)
    assert prediction.peak_bytes == pytest.approx(RUNS[name]["measured"]["peak_requested"], rel=0.05)
    assert "the difference is carried over" in notes_of(prediction)
    assert prediction.fits


def test_another_models_config_beside_a_recording_is_refused(tmp_path):
    folder = shutil.copytree(FIXTURES / "llama-lora", tmp_path / "run")
    saved(folder, LLAMA)
    with pytest.raises(tracekit.TracekitError, match="Give the job's own config"):
        tracekit.analyze(folder).whatif(lora_rank=0)


def test_tune_keeps_a_setting_that_is_asked_for():
    tuning = tracekit.analyze(FIXTURES / "llama-lora").tune(gpu="L4", quantization="nf4")
    assert tuning.best == {"quantization": "nf4"}
