"""Starts the processes that apply configs and advice, and returns what became of each case."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

RANKS = 2
_LIBRARIES = ("deepspeed", "transformers", "accelerate", "diffusers", "lightning", "peft", "torchmetrics", "trl")
# This only keeps a hung collective from holding up the tests for ever. It is chosen, at ten times the usual.
_LIMIT_SECONDS = 1200
_POLL_SECONDS = 0.2


def require_libraries():
    missing = [name for name in _LIBRARIES if not importlib.util.find_spec(name)]
    if not shutil.which("c++"):
        missing.append("a C++ compiler")
    if missing:
        give_up = pytest.fail if os.environ.get("TRACEKIT_REQUIRE_DEEPSPEED") else pytest.skip
        give_up(f"missing {', '.join(missing)}: run `make test-applied`")


def run_cases(cases, folder):
    """Each case has a "config", a "driver" and that driver's arguments."""
    for index, case in enumerate(cases):
        (folder / str(index)).mkdir()
        (folder / str(index) / "ds_config.json").write_text(json.dumps(case["config"]))
    (folder / "cases.json").write_text(json.dumps(cases))
    return run_module("tests.applied.job", folder, RANKS)


def run_module(module, folder, ranks, *arguments, on_gpu=False):
    """Runs a module on so many ranks, and returns the results that it leaves in the folder."""
    command = [sys.executable, "-X", "faulthandler", "-m", module, folder, *arguments]
    with (folder / "log").open("w") as log, ExitStack() as stack:
        processes = []
        for rank in range(ranks):
            environment = _environment(rank, ranks) | ({} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""})
            process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, cwd=folder)
            stack.enter_context(process)
            stack.callback(process.kill)
            processes.append(process)
        statuses = _wait(processes)
    assert statuses == [0] * ranks, (folder / "log").read_text()[-4000:]
    return json.loads((folder / "results.json").read_text())


def _wait(processes):
    """Returns the statuses once all the ranks have ended, or one has failed and left the others waiting for it."""
    deadline = time.monotonic() + _LIMIT_SECONDS
    while True:
        statuses = [process.poll() for process in processes]
        if None not in statuses or any(statuses) or time.monotonic() > deadline:
            return statuses
        time.sleep(_POLL_SECONDS)


def _environment(rank, ranks):
    place = dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
    place |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_SIZE"), str(ranks))
    # The Trainer takes a process that has a rank for one of several.
    return (
        os.environ
        | (place if ranks > 1 else {})
        | {
            "PYTHONPATH": str(Path(__file__).parents[2]),
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            "DS_ACCELERATOR": "cpu",
            "OMP_NUM_THREADS": "1",
            "HF_HUB_OFFLINE": "1",
            "TORCHDYNAMO_DISABLE": str(int(ranks > 1)),
            # DeepSpeed builds its CPU Adam with the ninja that pip put beside the interpreter.
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        }
    )
