"""Plans every head of the common kinds that the installed transformers has, each from its default config."""

from __future__ import annotations

import json
import re
import time
import warnings
from collections import Counter

import click
import transformers
from transformers.models.auto import modeling_auto

from tracekit.errors import TracekitError
from tracekit.evidence.model import ModelConfig
from tracekit.whatif.planning.capture import Simulated
from tracekit.whatif.planning.job import planned_job

_KINDS = (
    "CAUSAL_LM",
    "MASKED_LM",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SEQUENCE_CLASSIFICATION",
    "IMAGE_TEXT_TO_TEXT",
    "IMAGE_CLASSIFICATION",
    "SPEECH_SEQ_2_SEQ",
    "CTC",
)
_LENGTH = 64


def outcome(model_type: str, head: str) -> tuple[str, str]:
    """Returns whether the head was planned, and what was assumed or went wrong."""
    try:
        document = json.loads(transformers.CONFIG_MAPPING[model_type]().to_json_string())
    except Exception as error:  # Some configs have no defaults, or need another library.
        return "no default config", type(error).__name__
    model = ModelConfig(head, document | {"architectures": [head]})
    try:
        simulated = Simulated(
            planned_job(model, None, {"sequence_length": _LENGTH, "micro_batch": 2}, None, None, None)
        )
    except TracekitError as error:
        return "refused", error.cause
    open_ended = [one.text for one in simulated.simulation.assumptions if one.rules_out_a_fit]
    return ("planned, no fit promised", open_ended[0]) if open_ended else ("planned", "")


@click.command()
@click.argument("pattern", default="")
def main(pattern: str) -> None:
    """Prints each head that matches PATTERN and is not simply planned, and then a count for each kind."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    for kind in _KINDS:
        counts: Counter[str] = Counter()
        for model_type, heads in getattr(modeling_auto, f"MODEL_FOR_{kind}_MAPPING_NAMES").items():
            head, began = heads if isinstance(heads, str) else heads[0], time.perf_counter()
            if not re.search(pattern, f"{kind} {head}"):
                continue
            result, why = outcome(model_type, head)
            counts[result] += 1
            if why:
                click.echo(f"  {head}, {time.perf_counter() - began:.0f} s, {result}: {why}")
        click.echo(f"{kind}: {dict(counts)}")


if __name__ == "__main__":
    main()
