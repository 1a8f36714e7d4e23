"""What the recorder reads of the host and the GPU."""

import sys
from types import SimpleNamespace

import pytest

from tracekit.record import machine

READINGS = {
    "proc/meminfo": "MemTotal: 1000 kB\nMemAvailable: 600 kB\n",
    "proc/self/status": "VmHWM: 300 kB\nVmRSS: 200 kB\n",
}


@pytest.mark.parametrize(
    ("groups", "limits", "wanted"),
    [
        ("0::/job/step", {"job/memory.max": "5000\n", "job/step/memory.max": "max\n"}, 5000),
        ("3:cpu:/\n2:memory:/job", {"memory/job/memory.limit_in_bytes": "7000\n"}, 7000),
        ("2:memory:/", {"memory/memory.limit_in_bytes": "9223372036854771712\n"}, None),
    ],
)
def test_the_tightest_limit_above_the_process_is_noted(tmp_path, groups, limits, wanted):
    files = READINGS | {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    found = machine.describe_host(tmp_path)
    assert (found.get("limit_bytes"), found["resident_bytes"], found["used_bytes"]) == (wanted, 200 * 1024, 400 * 1024)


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
