"""A model that can be run without weights: a transformers config, or a module of the user's own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ModelConfig:
    name: str = field(compare=False)  # This is the path or the name on the Hub, as messages give it.
    document: dict[str, Any]

    @property
    def model_type(self) -> str:
        return str(self.document.get("model_type"))


@dataclass(frozen=True, eq=False)
class OwnModule:
    module: Any
    inputs: Any  # This is a tensor, a tuple of arguments or a dictionary of them, or None for a transformers model.
    loss: Callable[[Any], Any] | None = None

    @property
    def name(self) -> str:
        return type(self.module).__name__


Model = ModelConfig | OwnModule


def has_example_inputs(model: Model) -> bool:
    return isinstance(model, OwnModule) and model.inputs is not None
