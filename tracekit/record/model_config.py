"""The config of the transformers model that a job trains, and what was done to it since, for a later dry run."""

from __future__ import annotations

import json
import sys
from collections import Counter
from typing import Any

import torch

from tracekit.formats import SPECIAL_FLOAT
from tracekit.privacy import without_origin, without_secrets


def describe_model(root: torch.nn.Module) -> dict[str, Any] | None:
    """Returns the sidecar's `model` for the outermost transformers model in `root`, or None if it holds none.

    A root that holds several, or a model with a head of the job's own, is stored too. The dry run then differs from
    the measured peak, and the prediction says so.
    """
    model_class = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    model = next((part for part in root.modules() if model_class and isinstance(part, model_class)), None)
    if model is None:
        return None
    config = json.loads(model.config.to_json_string(use_diff=False), parse_constant=lambda name: {SPECIAL_FLOAT: name})
    # FSDP and the job's own code make subclasses, whose names transformers does not know.
    config["architectures"] = [next(one.__name__ for one in type(model).__mro__ if _is_of_transformers(one))]
    elements_by_width: Counter[int] = Counter()
    for weight in model.parameters():
        if weight.is_floating_point():
            elements_by_width[weight.element_size()] += getattr(weight, "ds_numel", weight.numel())
    ranks = [getattr(one, "r", 0) for one in vars(model).get("peft_config", {}).values()]
    return {
        "config": without_secrets(without_origin(config)),
        "attention": str(model.config._attn_implementation),
        "lora_rank": max((rank for rank in ranks if isinstance(rank, int)), default=0),
        "weight_bytes": max(elements_by_width, key=elements_by_width.__getitem__, default=None),
    }


def _is_of_transformers(kind: type) -> bool:
    return kind.__module__.startswith("transformers.")
