import pytest

from tests.builders import GIB, MIB, findings, first_device
from tests.oom.jobs import LAYERS, LINEAR, Job, in_model, main, trained_job
from tracekit import TracekitError


def test_each_activity_has_its_own_peak(tmp_path):
    job = trained_job()
    resident = sum(size for size, _ in job.live.values())
    job.evaluate(3)
    job.free(job.alloc(GIB, main(90, "~/torch/serialization.py:save")))
    device = first_device(job.analyze(tmp_path))
    assert list(device["activities"]) == ["setup", "training", "evaluation", "checkpoint_save"]
    assert device["activities"]["evaluation"] == resident + 2 * 10 * MIB
    assert device["activities"]["checkpoint_save"] == resident + GIB == device["peak"]["bytes"]


def test_a_teachers_pass_inside_the_step_is_training(tmp_path):
    job = Job()
    job.build()
    for step in range(3):
        (targets,) = job.forward(called_at=58, saves=False)
        job.update(job.backward([*job.forward(), targets]), makes_state=step == 0)
    assert list(first_device(job.analyze(tmp_path))["activities"]) == ["setup", "training"]


@pytest.mark.parametrize(
    ("around", "during"), [((), "evaluation"), (("~/torch/utils/checkpoint.py:checkpoint",), "training")]
)
def test_a_first_pass_that_saves_nothing_is_evaluation_unless_it_is_checkpointed(tmp_path, around, during):
    job = Job()
    job.build()
    for line in range(6 * LAYERS):
        job.free(job.alloc(MIB, in_model(line, LINEAR, *around)), in_model(line))
    assert job.fail(tmp_path, in_model(99, LINEAR)).oom["during"] == during


def test_what_is_made_after_a_fatal_failure_is_no_activity(tmp_path):
    job = trained_job()
    job.evaluate(3, keeps=GIB)
    job.oom(GIB, main(81))
    job.alloc(MIB, main(99, "~/torch/nn/modules/module.py:_apply"))
    assert first_device(job.analyze(tmp_path))["activities"]["setup"] < GIB


def test_an_evaluation_that_lets_go_of_its_results_is_no_leak(tmp_path):
    job = trained_job()
    before = set(job.live)
    job.evaluate(6, keeps=100 * MIB)
    for block in set(job.live) - before:
        job.free(block)
    for _ in range(3):
        job.update(job.backward(job.forward()))
    assert "memory-growth" not in findings(job.analyze(tmp_path))


def test_a_prediction_models_training_alone_and_says_so(tmp_path):
    plain, evaluating = trained_job(), trained_job()
    evaluating.evaluate(3, keeps=GIB)
    predictions = [
        job.analyze(tmp_path).whatif(micro_batch="2x", capacity="80GiB").to_dict() for job in (plain, evaluating)
    ]
    assert predictions[0]["peak_bytes"] == predictions[1]["peak_bytes"]
    assert [prediction["fits"] for prediction in predictions] == [True, None]
    assert "evaluation" in " ".join(predictions[1]["notes"])


def test_no_setting_is_predicted_to_cure_a_job_that_never_trains(tmp_path):
    job = Job()
    job.build()
    job.evaluate(6, keeps=GIB)
    with pytest.raises(TracekitError, match="failed in evaluation"):
        job.fail(tmp_path, main(81)).analysis.whatif(checkpointing=True)
