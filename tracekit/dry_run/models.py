"""Builds a model on the meta device: from a transformers config, or as a copy of the user's module."""

from __future__ import annotations

import copy
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import huggingface_hub.constants
import torch
import transformers
from transformers.integrations import hub_kernels
from transformers.models.auto import modeling_auto

from tracekit.dry_run.fakes import CPU
from tracekit.dry_run.tensors import DryRunError, is_small
from tracekit.evidence.plan import Assumption
from tracekit.formats import SPECIAL_FLOAT
from tracekit.settings import EAGER

# A key like these can name code on the Hub, or says how a checkpoint is stored. None shapes the model.
_IGNORED_KEY = re.compile(r"_.*|.*_implementation|auto_map|trust_remote_code|quantization_config|use_kernels")
# A config without `architectures` gets the first of these heads that its model has.
_USUAL_HEADS = (
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CTC_MAPPING_NAMES,
    modeling_auto.MODEL_MAPPING_NAMES,
)
# A model with 384 experts as modules in each of 61 layers has 120,000. Building more takes minutes.
_MOST_MODULES = 200_000
_OWN_MODULE_REMEDY = "If you trust that code, build the model yourself, and give the module to tracekit.plan()"


def from_config(document: dict[str, Any], dtype: Any, attention: str | None, assumptions: list[Assumption]) -> Any:
    """Builds the head that the config names, with transformers' own code and no other."""
    model_type = document.get("model_type")
    if model_type not in transformers.CONFIG_MAPPING:
        if "auto_map" in document:
            raise DryRunError(
                f"its architecture, {model_type}, needs remote code, which never runs", _OWN_MODULE_REMEDY
            )
        cause = f"transformers {transformers.__version__} has no architecture called {model_type}"
        raise DryRunError(cause, "Upgrade transformers, or give your own module to tracekit.plan()")
    head = _head(document, assumptions)
    if "auto_map" in document:
        assumptions.append(Assumption("The config names remote code. transformers' own code for it was run instead."))
    if "quantization_config" in document:
        text = "The checkpoint is quantised. The plan takes its weights to be as `precision` and `quantization` say."
        assumptions.append(Assumption(text))
    with _limited_modules(), torch.device("meta"):
        config = transformers.CONFIG_MAPPING[model_type].from_dict(_for_building(document))
        text_config = config.get_text_config()
        if type(text_config) is head.config_class:  # A head for text alone takes that part of a larger config.
            config = text_config
        # Left to itself, a model without fused attention may ask the Hub for a kernel.
        attention = attention or (None if head._supports_sdpa else EAGER)
        model = head._from_config(config, dtype=dtype, **({"attn_implementation": attention} if attention else {}))
    model.tie_weights()  # On the meta device, transformers 5.0 leaves that until the weights are loaded.
    return model


def _for_building(value: Any) -> Any:
    """Returns a copy of a config without the keys to ignore, and with the floats that JSON has no number for."""
    if isinstance(value, list):
        return list(map(_for_building, value))
    if not isinstance(value, dict):
        return value
    if value.keys() == {SPECIAL_FLOAT}:
        return float(value[SPECIAL_FLOAT])
    return {key: _for_building(item) for key, item in value.items() if not _IGNORED_KEY.fullmatch(key)}


@contextmanager
def without_the_hub() -> Iterator[None]:
    """Keeps transformers from fetching a backbone's config, and from loading a kernel, which would be remote code."""
    with (
        mock.patch.object(huggingface_hub.constants, "HF_HUB_OFFLINE", True),
        mock.patch.object(hub_kernels, "is_kernels_available", lambda: False, create=True),
        mock.patch.object(hub_kernels, "_kernels_available", False, create=True),  # Earlier releases ask this.
    ):
        yield


def _head(document: dict[str, Any], assumptions: list[Assumption]) -> Any:
    model_type, names = document["model_type"], document.get("architectures")
    if isinstance(names, list) and names:
        name = str(names[0])
    else:
        found = next((heads[model_type] for heads in _USUAL_HEADS if model_type in heads), None)
        if found is None:
            raise DryRunError("it names no model class", 'Add one, as in "architectures": ["LlamaForCausalLM"]')
        name = found if isinstance(found, str) else found[0]
        assumptions.append(Assumption(f"The config names no class under `architectures`, so {name} is planned."))
    head = getattr(transformers, name, None) if name.isidentifier() else None
    if isinstance(head, type) and issubclass(head, transformers.PreTrainedModel):
        return head
    if getattr(head, "_backends", None):  # transformers has a placeholder for a class whose library is missing.
        raise DryRunError(f"{name} needs {' and '.join(head._backends)}", "Install that")  # type: ignore[union-attr]
    if "auto_map" in document:
        raise DryRunError(f"its class, {name}, needs remote code, which never runs", _OWN_MODULE_REMEDY)
    cause = f"transformers {transformers.__version__} has no model class called {name}"
    raise DryRunError(cause, "Correct `architectures`, or upgrade transformers")


@contextmanager
def _limited_modules() -> Iterator[None]:
    count, thread = 0, threading.get_ident()

    def count_module(*_: object) -> None:
        nonlocal count
        count += threading.get_ident() == thread
        if count > _MOST_MODULES:
            raise DryRunError(f"the model has more than {_MOST_MODULES:,} modules", "Check its numbers of layers")

    with torch.nn.modules.module.register_module_module_registration_hook(count_module):
        yield


def tensor_stores(model: Any) -> Iterator[tuple[dict[str, Any], str, Any]]:
    """Yields each weight, buffer and other tensor of the model's modules, with the dictionary and key that hold it."""
    for module in model.modules():
        for store in (module._parameters, module._buffers, vars(module)):
            yield from ((store, key, value) for key, value in list(store.items()) if isinstance(value, torch.Tensor))


def copy_without_weights(module: Any) -> Any:
    """Returns a copy of the user's module whose weights are on the meta device. Small buffers keep their values."""
    stand_ins = {}
    for _, _, tensor in tensor_stores(module):
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or hasattr(tensor, "ds_tensor"):
            cause = f"it holds a {type(tensor).__name__} that is sharded, quantised or not yet initialised"
            raise DryRunError(cause, "Give the plain module, and set the sharding or the quantization here")
        if isinstance(tensor, torch.nn.Parameter):
            stand_ins[id(tensor)] = torch.nn.Parameter(torch.empty_like(tensor, device="meta"), tensor.requires_grad)
        else:
            stand_ins[id(tensor)] = detached_copy(tensor)
    return copy.deepcopy(module, stand_ins)


def detached_copy(tensor: Any) -> Any:
    """Returns a copy on the CPU if the tensor is small and has values, and else one on the meta device."""
    if tensor.is_meta or not is_small(tensor):
        return torch.empty_like(tensor, device="meta")
    return tensor.detach().to(CPU, copy=True)


def allocated(tensor: Any) -> Any:
    """Returns a tensor like this one that the ledger has seen being made."""
    if not tensor.is_meta:
        return tensor.clone()
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)


def layers_of(model: Any) -> list[Any]:
    """Returns the repeated layers: those that transformers never splits, or else the items of the outermost lists."""
    names = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    return _outermost_items(model, names) or _outermost_items(model, None)


def _outermost_items(module: Any, class_names: set[str] | None) -> list[Any]:
    children = list(module.children())
    if isinstance(module, torch.nn.ModuleList | torch.nn.Sequential):
        with_weights = [child for child in children if next(child.parameters(), None) is not None]
        items = [child for child in with_weights if class_names is None or type(child).__name__ in class_names]
        if len(items) > (class_names is None):  # A list of one is only a wrapper.
            return items
    return [item for child in children for item in _outermost_items(child, class_names)]
