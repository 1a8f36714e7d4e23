"""The job's environment, its launcher and its GPU's other users."""

import sys
from types import SimpleNamespace

import pytest

from tracekit.record import machine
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


@pytest.mark.parametrize(
    ("visible", "uuid", "device"), [("MIG-abc", None, "MIG-abc"), ("0", "abc", "MIG-abc"), ("0", "abc", "GPU-abc")]
)
def test_processes_are_listed_on_a_mig_slice_and_on_a_whole_gpu(monkeypatch, visible, uuid, device):
    processes = {device: [SimpleNamespace(pid=41, usedGpuMemory=1000)]}
    nvml = SimpleNamespace(
        NVMLError=KeyError,
        nvmlInit=lambda: None,
        nvmlDeviceGetHandleByUUID=lambda name: processes[name],
        nvmlDeviceGetComputeRunningProcesses=lambda handle: handle,
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert machine.bytes_by_process(0, uuid) == {41: 1000}
