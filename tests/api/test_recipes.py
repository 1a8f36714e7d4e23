"""Runs the commands of docs/recipes.md in a shell, on real captures, and looks for the lines that it shows."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.builders import FIXTURES
from tests.record.jobs import HANG_SECONDS, training

PAGE = (Path(__file__).parents[2] / "docs/recipes.md").read_text()
SECTIONS = dict(re.findall(r"(?ms)^## ([^\n]+)\n(.*?)(?=^## |\Z)", PAGE))
BLOCKS = [(title, block) for title, text in SECTIONS.items() for block in re.findall(r"(?s)```console\n(.*?)```", text)]

OFFLOAD = {"before": "time-zero2", "after": "time-zero2-offload"}
INPUTS = {
    "I have only a log": {"job.log": "oom-logits/rank0.log"},
    "Memory leaks": {"run": "walked-zero3"},
    "Plan a job": {},
    "It failed in evaluation": {"run": "walked-lightning-metric"},
    "Offload made it slow": OFFLOAD,
    "Find the fastest config": {"run": "opt-offload"},
    "One rank is late": {"run": "ranks-pauses"},
    "Gate a pull request": OFFLOAD,
    "Slurm": {},
}
SLURM_OUTPUT = (
    "slurmstepd: error: Detected 1 oom_kill event in StepId=4242.0. Some of the step tasks have been OOM Killed.\n"
)
LLAMA_8B = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 32768,
}
# This stands in for Slurm's launcher: it starts two tasks, and passes the environment on.
SRUN = '#!/bin/sh\nSLURM_PROCID=0 "$@" &\nSLURM_PROCID=1 "$@" && wait $!\n'


def prepare(folder, title):
    for name, fixture in INPUTS[title].items():
        copy = shutil.copytree if (FIXTURES / fixture).is_dir() else shutil.copy
        copy(FIXTURES / fixture, folder / name)
    (folder / "train.py").write_text(training("train(8)"))
    (folder / "slurm-4242.out").write_text(SLURM_OUTPUT)
    if title == "Plan a job":
        (folder / "config.json").write_text(json.dumps(LLAMA_8B))
    (folder / "srun").write_text(SRUN)
    (folder / "srun").chmod(0o755)


def test_every_recipe_has_commands():
    assert {title for title, _ in BLOCKS} == set(SECTIONS) == set(INPUTS)


@pytest.mark.slow
@pytest.mark.parametrize(("title", "block"), BLOCKS, ids=[title for title, _ in BLOCKS])
def test_the_commands_run_and_print_what_is_shown(tmp_path, title, block):
    prepare(tmp_path, title)
    commands = [line[2:] for line in block.splitlines() if line.startswith("$ ")]
    shown = [line for line in block.splitlines() if not line.startswith("$ ")]
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    # A block that prints an exit status expects it not to be 0.
    options = [] if "echo $?" in commands else ["-e"]
    result = subprocess.run(
        ["bash", *options, "-c", "\n".join(commands)],
        cwd=tmp_path,
        env=os.environ | {"PATH": path, "SLURM_JOB_ID": "4242", "COLUMNS": "110"},
        capture_output=True,
        text=True,
        timeout=HANG_SECONDS,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout
    assert [line for line in shown if line not in result.stdout.splitlines()] == [], result.stdout
    for output in re.findall(r"(?:-o|--html|--write-config|>) ([\w.]+)(?:\s|$)", "\n".join(commands)):
        assert (tmp_path / output).exists()
