"""The variables that carry the recorder into a job, and those that tell its launcher."""

import pytest

from tracekit.record.attach import with_recorder, without_recorder
from tracekit.record.options import RecorderOptions
from tracekit.record.sidecar import launcher_of


@pytest.mark.parametrize("users", [{}, {"PYTHONPATH": "src", "PYTHONUNBUFFERED": "1"}])
def test_the_recorders_variables_can_be_taken_out_again(monkeypatch, users):
    recorded = with_recorder(users, RecorderOptions("run"))
    for name, value in recorded.items():
        monkeypatch.setenv(name, value)
    assert without_recorder(recorded, RecorderOptions.from_environment()) == users


@pytest.mark.parametrize(
    ("variables", "launcher"),
    [
        ({"RANK": "0"}, None),
        ({"SLURM_PROCID": "0"}, "slurm"),
        ({"SLURM_PROCID": "0", "TORCHELASTIC_RUN_ID": "none"}, "torchrun"),
        ({"TORCHELASTIC_RUN_ID": "none", "ACCELERATE_DYNAMO_MODE": "default"}, "accelerate"),
        ({"CROSS_SIZE": "1", "LOCAL_SIZE": "8"}, "deepspeed"),
        ({"CROSS_SIZE": "2", "LOCAL_SIZE": "8"}, "deepspeed-multinode"),
    ],
)
def test_the_launcher_is_the_one_that_the_user_ran(variables, launcher):
    assert launcher_of(variables) == launcher
