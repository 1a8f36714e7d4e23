"""Plans beside the same jobs, really trained on a GPU, and the time and memory that planning takes."""

from __future__ import annotations

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import click

import tracekit
from tracekit.units import GIB

# Each has a model's config, the settings, and torch's own counters from benchmarks/planned_job.py.
RUNS: list[dict[str, Any]] = json.loads((Path(__file__).parent.parent / "fixtures/planned-runs.json").read_text())

_LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 128256, "num_key_value_heads": 8}
_LLAMA |= {"max_position_embeddings": 131072}
_8B = _LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
_70B = _LLAMA | {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
_SHARDED = {"sequence_length": 8192, "zero_stage": 3, "checkpointing": True, "gpu": "A100-80GB"}
# Each has a config, the arguments of tracekit.plan(), and the marks for seconds and for bytes of RAM.
_TIMED: dict[str, tuple[dict[str, Any], dict[str, Any], int, float | None]] = {
    "8B, ZeRO-3 on 4 GPUs": (_8B, _SHARDED | {"world_size": 4}, 5, 1.5e9),
    "8B, LoRA": (_8B, {"sequence_length": 4096, "lora_rank": 16, "checkpointing": True, "gpu": "H100"}, 5, 1.5e9),
    "8B, too large for its GPU": (_8B, {"sequence_length": 2048, "micro_batch": 4, "gpu": "RTX-4090"}, 5, 1.5e9),
    "70B, ZeRO-3 on 64 GPUs": (_70B, _SHARDED | {"world_size": 64}, 15, None),
    "70B, too large for its GPUs": (_70B, _SHARDED | {"world_size": 8}, 15, None),
}
_TIMES_RUN = 3


def planned(config: dict[str, Any], **arguments: Any) -> tracekit.Plan:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "config.json")).write_text(json.dumps(config))
        return tracekit.plan(path, **arguments)


@click.group()
def main() -> None:
    """Prints Markdown tables."""


@main.command()
def accuracy() -> None:
    """Plans each real run."""
    click.echo(
        "| Job | Group | Measured, GiB | Error | Error when first planned | In reserved |\n|---|---|--:|--:|--:|--:|"
    )
    for run in (run for run in RUNS if "room" not in run):
        found, measured = planned(run["config"], **run["set"]).to_dict(), run["measured"]
        peak = measured["peak_requested"]
        first = f"{run['first_predicted'] / peak - 1:+.1%}" if "first_predicted" in run else ""
        reserved = found["reserved_bytes"] / measured["peak_reserved"] - 1
        errors = f"{found['peak_bytes'] / peak - 1:+.1%} | {first} | {reserved:+.0%}"
        click.echo(f"| {run['name']} | {run['group']} | {peak / GIB:.2f} | {errors} |")


@main.command()
def speed() -> None:
    """Times whole plans, with their limits and fixes, each in a new process. It exits with 1 if one misses its mark."""
    click.echo("| Plan | Seconds after the imports | Mark | RAM, GB | Mark |\n|---|--:|--:|--:|--:|")
    is_missed = False
    for name, (_, _, most_seconds, most_bytes) in _TIMED.items():
        command = [sys.executable, "-m", "benchmarks.plan", "one", name]
        runs = [json.loads(subprocess.check_output(command)) for _ in range(_TIMES_RUN)]
        seconds, resident = (median(run[column] for run in runs) for column in range(2))
        is_missed |= seconds > most_seconds or resident > (most_bytes or resident)
        click.echo(
            f"| {name} | {seconds:.1f} | {most_seconds} | {resident / 1e9:.2f} | {(most_bytes or 0) / 1e9 or ''} |"
        )
    sys.exit(is_missed)


@main.command(hidden=True)
@click.argument("name")
def one(name: str) -> None:
    import peft  # noqa: F401
    import transformers.models.llama.modeling_llama  # noqa: F401

    import tracekit.api.planning
    import tracekit.dry_run.step  # noqa: F401

    config, arguments, _, _ = _TIMED[name]
    began = time.perf_counter()
    planned(config, **arguments)
    click.echo(json.dumps([time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024]))


if __name__ == "__main__":
    main()
