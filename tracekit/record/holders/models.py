"""The job's models and optimizers, and the modes that it runs in."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tracekit.record.holders import tensors
from tracekit.record.holders.frames import Call
from tracekit.record.holders.links import attributes_of, class_name
from tracekit.record.holders.paths import Path
from tracekit.record.holders.statement import operand
from tracekit.vocabulary.holder_kinds import FROZEN, TRAINED, UNSTEPPED

# transformers, diffusers and timm keep the switch for checkpointing under these names.
_CHECKPOINTING_SWITCHES = ("gradient_checkpointing", "activation_checkpointing", "grad_checkpointing")
_MOST_LISTED = 32
_MOST_INPUTS = 4


def modes() -> dict[str, Any]:
    """Returns the current thread's grad mode and autocast dtype. It is cheap enough to call at every failure."""
    autocast = str(torch.get_autocast_dtype("cuda")).removeprefix("torch.") if torch.is_autocast_enabled() else None
    return {"grad_enabled": torch.is_grad_enabled(), "autocast": autocast}


def is_module(thing: object) -> bool:
    return issubclass(type(thing), torch.nn.Module)


def is_model_call(call: Call) -> bool:
    return call.function in ("forward", "_call_impl") and is_module(call.variables.get("self"))


def _registered(module: object, module_dict: str) -> list[Any]:
    """Returns the values of a module's `_modules` or `_parameters`."""
    found: Any = attributes_of(module).get(module_dict)
    return [one for one in dict.values(found) if one is not None] if issubclass(type(found), dict) else []


def _submodules(model: object) -> list[object]:
    found, seen = [model], {id(model)}
    for module in found:
        fresh = {id(child): child for child in _registered(module, "_modules") if id(child) not in seen}
        seen.update(fresh)
        found += fresh.values()
    return found


def _stepped_by(optimizer: object) -> list[object]:
    groups = attributes_of(optimizer).get("param_groups")
    lists = [dict.get(group, "params") for group in groups if type(group) is dict] if type(groups) is list else []
    return [weight for weights in lists if type(weights) is list for weight in weights]


class Models:
    """The modules and optimizers among some objects, and which weights those optimizers step."""

    def __init__(self, objects: Sequence[object]) -> None:
        self._modules = [thing for thing in objects if is_module(thing)]
        self.optimizers = [thing for thing in objects if issubclass(type(thing), torch.optim.Optimizer)]
        self._owners = {id(one): module for module in self._modules for one in _registered(module, "_parameters")}
        self._stepped = {id(weight) for optimizer in self.optimizers for weight in _stepped_by(optimizer)}
        # An optimizer may step copies of the weights, as DeepSpeed's does. Which weights those are is then unknown.
        self._steps_copies = not self._stepped <= self._owners.keys()

    def role_of(self, weight: object) -> str:
        if not tensors.read(weight, "requires_grad"):
            return FROZEN
        return TRAINED if self.wants_gradient(weight) else UNSTEPPED

    def wants_gradient(self, leaf: object) -> bool:
        """Tells whether a leaf's gradient may be of use. That of an input, as in an adversarial attack, always may."""
        return self._steps_copies or id(leaf) in self._stepped or id(leaf) not in self._owners

    def layer_of(self, weight: object) -> str | None:
        return class_name(self._owners[id(weight)]) if id(weight) in self._owners else None

    def describe(self, paths: Mapping[int, Path], calls: Sequence[Call]) -> dict[str, Any]:
        inner = {id(child) for module in self._modules for child in _registered(module, "_modules")}
        outermost = [module for module in self._modules if id(module) not in inner and id(module) in paths]
        running = [call.variables["self"] for call in calls if is_model_call(call)]
        models, weights = [], []
        for model in outermost:
            parts = _submodules(model)
            if own := {id(one) for part in parts for one in _registered(part, "_parameters")}:
                models.append(_model(model, parts, paths[id(model)], running))
                weights.append(own)
        optimizers = []
        for optimizer in (one for one in self.optimizers if id(one) in paths):
            stepped = set(map(id, _stepped_by(optimizer)))
            names = [model["path"] for model, own in zip(models, weights, strict=True) if not stepped.isdisjoint(own)]
            optimizers.append({"path": paths[id(optimizer)].exact(), "kind": class_name(optimizer), "steps": names})
        return {"models": models[:_MOST_LISTED], "optimizers": optimizers[:_MOST_LISTED], "inputs": _inputs(calls)}


def _model(model: object, parts: list[object], path: Path, running: list[object]) -> dict[str, Any]:
    settings = {id(part): attributes_of(part) for part in parts}
    checkpointed = [one for one in settings.values() if any(one.get(name) is True for name in _CHECKPOINTING_SWITCHES)]
    called = next((settings[id(module)] for module in running if id(module) in settings), None)
    # It is the layers' own mode that decides whether they are checkpointed.
    deciding = checkpointed or [called or settings[id(model)]]
    return {
        "path": path.exact(),
        "kind": class_name(model),
        "is_running": called is not None,
        "training": any(one.get("training") is True for one in deciding),
        "checkpointing": bool(checkpointed),
    }


def _inputs(calls: Sequence[Call]) -> list[dict[str, Any]]:
    """Describes the tensors that the outermost module was called with."""
    call = next((call for call in calls if call.function == "_call_impl" and is_model_call(call)), None)
    if call is None:
        return []
    positional, named = call.variables.get("args"), call.variables.get("kwargs")
    given = [("input", value) for value in positional] if type(positional) is tuple else []
    given += named.items() if type(named) is dict else []
    return [found for name, value in given for found in operand(name, value)][:_MOST_INPUTS]
