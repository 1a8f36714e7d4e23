"""Which document a recorded job's config is written from."""

import json
import os
import shutil

import pytest

from tests.builders import FIXTURES

RECORDING = FIXTURES / "recorded-zero3-oom"
MICRO = "train_micro_batch_size_per_gpu"
COPY = {
    MICRO: 20,
    "bf16": {"enabled": True},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 5e7},
    "gradient_clipping": "auto",
    "comet": {"project": "mine"},
}
OWN = COPY | {"comet": {"project": "mine", "api_key": "hunter2"}}
HALVED = {MICRO: 10, "gradient_accumulation_steps": 2}


@pytest.fixture
def original(tmp_path):
    return tmp_path / "ds.json"


@pytest.fixture
def run(tmp_path, original):
    folder = shutil.copytree(RECORDING, tmp_path / "run")
    sidecar = json.loads((folder / "rank0.tracekit.json").read_text())
    sidecar["deepspeed_config_as_given"] = {"config": COPY, "path": str(original)}
    (folder / "rank0.tracekit.json").write_text(json.dumps(sidecar))
    return folder


@pytest.fixture
def halve(cli, run):
    def write(target=run / "new.json"):
        result = cli("whatif", run, "--set=micro_batch=10", "--write-config", target, "--json")
        if result.exit_code:
            return None, result.stderr
        return json.loads(target.read_text()), " ".join(json.loads(result.stdout)["notes"])

    return write


@pytest.mark.slow
def test_the_file_that_the_job_read_is_used_and_never_written_over(halve, original):
    original.write_text(text := json.dumps(OWN | {"gradient_clipping": 0.5}))
    document, notes = halve()
    assert document == json.loads(text) | HALVED
    assert f"made from {original}, which the job read, and where gradient_clipping has been edited" in notes
    assert "one of the inputs" in halve(original)[1]
    assert original.read_text() == text


@pytest.mark.slow
@pytest.mark.parametrize("there", ["nothing", "another job's", "no config", "a damaged one", "a pipe"])
def test_otherwise_the_recordings_copy_is_used(halve, original, there):
    texts = {
        "another job's": json.dumps(OWN | {MICRO: 5}),
        "no config": '{"password": "hunter2"}',
        "a damaged one": json.dumps(OWN)[:-9],
    }
    if there in texts:
        original.write_text(texts[there])
    elif there == "a pipe":
        os.mkfifo(original)
    document, notes = halve()
    assert document == COPY | HALVED
    assert "the recording's copy" in notes
    assert (f"now has another {MICRO}" in notes) == (there == "another job's")


@pytest.mark.slow
def test_a_file_beside_the_capture_comes_first(halve, run, original):
    original.write_text(json.dumps(OWN))
    (run / "ds_config.json").write_text(json.dumps(beside := COPY | {"wandb": {"enabled": True}}))
    assert halve()[0] == beside | HALVED


@pytest.mark.slow
def test_a_config_written_earlier_is_not_edited_again(cli, halve, run):
    assert cli("whatif", run, "--set=reduce_bucket_size=1e6", "--write-config", run / "first.json").exit_code == 0
    assert halve()[0] == COPY | HALVED


@pytest.mark.slow
def test_an_older_recording_says_what_was_lost(cli, tmp_path):
    result = cli("whatif", RECORDING, "--set=micro_batch=10", "--write-config", tmp_path / "new.json", "--json")
    assert json.loads((tmp_path / "new.json").read_text()).items() >= (HALVED | {"train_batch_size": 20}).items()
    assert any("monitor blocks" in note for note in json.loads(result.stdout)["notes"])
