"""Counts a model's weights, for the predictor to shard and offload."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from tracekit.dry_run.adapters import FourBitLinear
from tracekit.evidence.plan import ModelSizes


def bytes_of(tensors: Iterable[Any]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def model_sizes(name: str, model: Any, layers: Sequence[Any], config: Any) -> ModelSizes:
    """Counts a model that has weights to train. `config` is its transformers config for text, or None."""
    weights = list(model.parameters())
    trained = [weight for weight in weights if weight.requires_grad]
    elements_by_width: Counter[int] = Counter()
    for weight in trained:
        elements_by_width[weight.element_size()] += weight.numel()
    tables = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    projections = {module.weight for module in model.modules() if isinstance(module, torch.nn.Linear)}
    largest_table = max((table.nbytes for table in tables), default=0)
    # Each byte of a 4-bit layer holds two weights.
    packed = sum(module.weight.numel() for module in model.modules() if isinstance(module, FourBitLinear))
    return ModelSizes(
        name=name,
        all_parameters=sum(weight.numel() for weight in weights) + packed,
        parameters=elements_by_width.total(),
        weight_bytes=elements_by_width.most_common(1)[0][0],
        frozen_bytes=bytes_of(weight for weight in weights if not weight.requires_grad),
        embedding_bytes=largest_table if tables.isdisjoint(projections) else 0,
        vocabulary_bytes=bytes_of(tables),
        largest_weight_bytes=max(weight.nbytes for weight in trained),
        layer_bytes=tuple(bytes_of(layer.parameters()) for layer in layers),
        factored_bytes=sum(map(_factored_bytes, trained)),
        hidden_size=positive_setting(config, "hidden_size"),
        longest_sequence=longest_sequence(config),
    )


def _factored_bytes(weight: Any) -> int:
    """Adafactor keeps 32-bit means over each of the last two dimensions, which saves little for a convolution."""
    if weight.dim() < 2:
        return int(torch.float32.itemsize * weight.numel())
    return int(torch.float32.itemsize * sum(weight.numel() // max(1, side) for side in weight.shape[-2:]))


def positive_setting(config: Any, *names: str) -> int | None:
    """Returns the first of these settings that the config has as a positive whole number."""
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if isinstance(value, int) and value > 0), None)


def longest_sequence(config: Any) -> int | None:
    return positive_setting(config, "max_target_positions", "max_position_embeddings", "max_seq_len")
