"""One module in the list is all that a new framework needs."""

from dataclasses import replace

import pytest

from tests.builders import BACKWARD, BUILD, FORWARD, GIB, MAIN, MIB, Snapshot, by_size, findings, stack
from tests.frameworks import made_up
from tracekit.errors import TracekitError
from tracekit.frameworks import registry
from tracekit.scenario import StateModel

MAILBOX = stack("~/shardwell/post.py:open_mailbox") + MAIN
COMMIT = stack("~/shardwell/engine.py:commit") + MAIN


@pytest.fixture
def listed(monkeypatch):
    monkeypatch.setattr(registry, "FRAMEWORKS", [*registry.FRAMEWORKS, made_up.FRAMEWORK])


def failed_job(folder):
    job = Snapshot()
    job.alloc(100 * MIB, BUILD)
    job.alloc(7 * MIB, MAILBOX)
    saved = job.alloc(GIB, FORWARD)
    job.free(job.alloc(3 * MIB, BACKWARD), BACKWARD)
    job.free(saved, BACKWARD)
    job.free(job.alloc(MIB, COMMIT), COMMIT)
    for _ in range(30):
        job.alloc(2 * GIB, FORWARD)
    job.oom(2 * GIB)
    return job.analyze(folder)


def test_a_listed_framework_gives_its_labels_and_its_phases(tmp_path, listed, cli):
    analysis = failed_job(tmp_path)
    assert by_size(analysis)[7 * MIB] == "comm_buffer"
    assert by_size(analysis, "rule")[7 * MIB] == "shardwell.mailbox"
    assert "reduce_bucket_size" not in str(analysis)
    assert by_size(analysis, "phase")[MIB] == "optimizer"
    assert "sends gradients" in cli("explain", "shardwell.mailbox").output


def test_its_spelling_replaces_the_general_words(tmp_path, listed):
    job = Snapshot()
    job.alloc(7 * MIB, MAILBOX)
    for _ in range(30):
        job.alloc(2 * GIB, FORWARD)
    job.oom(2 * GIB)
    fixes = findings(job.analyze(tmp_path))["out-of-memory"]["fix"]
    assert fixes.startswith("turn on recomputation: shardwell.Engine(recompute=True)")


def healthy_job(folder):
    job = Snapshot()
    job.alloc(100 * MIB, BUILD)
    job.alloc(7 * MIB, MAILBOX)
    for _ in range(3):
        saved = job.alloc(GIB, FORWARD)
        gradient = job.alloc(100 * MIB, BACKWARD)
        job.free(saved, BACKWARD)
        job.free(job.alloc(MIB, COMMIT), COMMIT)
        job.free(gradient, COMMIT)
    return job.analyze(folder)


@pytest.mark.parametrize("change", [{"world_size": 8}, {"zero_stage": 3}, {"gradient_accumulation_steps": 4}])
def test_without_a_state_model_a_change_of_the_state_is_refused(tmp_path, listed, change):
    with pytest.raises(TracekitError, match="the job uses shardwell, and the predictor has no model"):
        healthy_job(tmp_path).whatif(**change)


def test_without_a_state_model_the_batch_is_still_predicted(tmp_path, listed):
    assert healthy_job(tmp_path).whatif(micro_batch="2x").peak_bytes == 2 * GIB + (100 + 7 + 100) * MIB


def test_a_state_model_gives_the_buckets_of_more_ranks(tmp_path, monkeypatch):
    model = StateModel("shardwell", "shardwell", has_whole_buckets=True)
    monkeypatch.setattr(registry, "FRAMEWORKS", [*registry.FRAMEWORKS, replace(made_up.FRAMEWORK, state_model=model)])
    assert healthy_job(tmp_path).whatif(world_size=8).to_dict()["by_category"]["comm_buffer"] == 100 * MIB


def test_an_unlisted_framework_gives_nothing(tmp_path):
    analysis = failed_job(tmp_path)
    assert by_size(analysis)[7 * MIB] != "comm_buffer"
    assert by_size(analysis, "phase")[MIB] != "optimizer"
    assert "shardwell" not in findings(analysis)["out-of-memory"]["fix"]
