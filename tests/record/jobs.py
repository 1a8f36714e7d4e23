"""Small jobs, and ways to run them under `tracekit record` and to read what it wrote."""

import gzip
import importlib.util
import json
import os
import socket
import subprocess
import sys
import textwrap

import pytest

TRAINING = """
import os, torch
if "WORLD_SIZE" in os.environ:
    torch.distributed.init_process_group("gloo")
model = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 8))
if "WORLD_SIZE" in os.environ:
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters())
def train(steps):
    for _ in range(steps):
        model(torch.randn(64, 256)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
"""
PARAMETER_BYTES = 4 * (257 * 512 + 513 * 8)
DEFAULT_STEPS = 3
HANG_SECONDS = 300
RECORD = [sys.executable, "-m", "tracekit", "record", "-o", "run", "--"]
# DeepSpeed would otherwise compile its shared-memory collectives, which one rank has no use for.
DEEPSPEED_PREAMBLE = """
import deepspeed, torch
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
"""
ADAM = {"type": "Adam", "params": {"torch_adam": True}}


def training(script):
    return TRAINING + textwrap.dedent(script)


def start(folder, script, launcher=(), **environment):
    (folder / "train.py").write_text(textwrap.dedent(script))
    command = [*RECORD, sys.executable, *launcher, "train.py"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=folder, env=os.environ | environment, **pipes)


def record(folder, script, launcher=(), **environment):
    """Returns the status, the output and the errors of a Python script."""
    with start(folder, script, launcher, **environment) as job:
        try:
            output, errors = job.communicate(timeout=HANG_SECONDS)
        finally:
            job.kill()
    return job.returncode, output, errors


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def record_two_ranks(folder, script):
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return record(folder, script, ["-m", "torch.distributed.run", *options])


def needs(*libraries):
    missing = [name for name in libraries if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"Not installed: {', '.join(missing)}.")


def record_one_rank(folder, script):
    """Records a DeepSpeed script on the CPU, which must succeed without a warning from the recorder."""
    place = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    script = DEEPSPEED_PREAMBLE + textwrap.dedent(script)
    status, _, errors = record(folder, script, DS_ACCELERATOR="cpu", HF_HUB_OFFLINE="1", **place)
    assert status == 0, errors
    assert "tracekit: warning" not in errors


def record_command(folder, *command, **options):
    return subprocess.run(
        [*RECORD, *command], cwd=folder, capture_output=True, text=True, timeout=HANG_SECONDS, **options
    )


def sidecar(folder, rank=0):
    return json.loads((folder / f"run/rank{rank}.tracekit.json").read_text())


def traced_names(folder):
    """Returns the name of every event in the trace."""
    events = json.loads(gzip.decompress((folder / "run/rank0.trace.json.gz").read_bytes()))["traceEvents"]
    return [event.get("name", "") for event in events]


def traced_steps(folder):
    return sum(name.startswith("ProfilerStep#") for name in traced_names(folder))
