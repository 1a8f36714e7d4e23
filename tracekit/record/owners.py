"""Which blocks are the weights, gradients and state of the live models, optimizers and DeepSpeed engines.

An owner says what a block is, while a holder (see `holders`) says which variable keeps it alive. The two searches are
separate because this one also runs as the trace ends, where there is no walk, and must be complete where a walk stops
at its limits. It also asks the models for `named_parameters()`, and a walk may call none of the job's methods.
No tensor's values are read.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from tracekit.record.guard import warn_on_failure
from tracekit.record.holders.heap import tracked_objects
from tracekit.record.model_config import describe_model
from tracekit.vocabulary import categories

# These attributes of DeepSpeed's optimizer wrappers hold their buffers, in one release or another.
_WRAPPER_BUFFERS = {
    categories.PARAMETER: (
        "bit16_groups_flat",
        "bf16_groups_flat",
        "fp16_groups_flat",
        "fp16_partitioned_groups_flat",
        "lp_param_buffer",
    ),
    categories.MASTER_WEIGHT: (
        "single_partition_of_fp32_groups",
        "fp32_partitioned_groups_flat",
        "fp32_groups_flat_partition",
        "fp32_groups_flat",
        "fp32_groups",
    ),
    categories.GRADIENT: ("grad_partitions_flat_buffer", "grads_in_partition", "fp32_groups_gradients_flat"),
    categories.COMM_BUFFER: (
        "ipg_buffer",
        "_DeepSpeedZeroOptimizer_Stage3__ipg_bucket_flat_buffer",
        "temp_grad_buffer_for_gpu_offload",
    ),
}


@dataclass
class Owners:
    """The blocks that belong to a model, an optimizer or an engine at one moment, for the sidecar's `owners`."""

    time_ns: int
    # Each (device, address) has its (bytes, category, name).
    # Views share a block, and the first to be seen names it.
    blocks: dict[tuple[str, int], tuple[int, str, str]] = field(default_factory=dict)
    trained_parameters: int = 0
    model: dict[str, Any] | None = None
    deepspeed_config: dict[str, Any] | None = None
    # This is the engine's own dictionary and no copy, since `GivenConfigs` looks it up by identity.
    engine_config_object: object = None

    def add(self, value: object, category: str, name: str) -> None:
        for tensor in _tensors(value):
            try:
                storage = tensor.untyped_storage()
                if storage.nbytes():
                    self.blocks.setdefault((str(tensor.device), storage.data_ptr()), (storage.nbytes(), category, name))
            except (RuntimeError, NotImplementedError):  # A sparse, meta or wrapped tensor has no one block.
                continue


def _tensors(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield getattr(value, "_local_tensor", value)  # A DTensor holds only its shard.
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


def find_owners() -> Owners:
    """Finds the models, optimizers and engines among all live objects, since the job hands the recorder none."""
    owners = Owners(time.time_ns())
    # isinstance() would wake lazy proxies, so the types are compared. This search runs only when files are written.
    wanted = (torch.nn.Module, torch.optim.Optimizer)
    found = [item for item in tracked_objects() if issubclass(type(item), wanted)]
    modules = [item for item in found if isinstance(item, torch.nn.Module) and "_modules" in vars(item)]
    optimizers = [item for item in found if isinstance(item, torch.optim.Optimizer) and "state" in vars(item)]
    engine_type = getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", ())
    for engine in (module for module in modules if isinstance(module, engine_type)):
        _add_engine(owners, engine)
    children = {id(child) for module in modules for child in module._modules.values()}
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    stepped = {id(parameter) for group in groups for parameter in group["params"]}
    names: dict[int, str] = {}
    main_model, most = None, 0
    for root in (module for module in modules if id(module) not in children):
        trained = _add_model(owners, root, names)
        is_trained = isinstance(root, engine_type) or any(id(parameter) in stepped for parameter in root.parameters())
        if is_trained:
            owners.trained_parameters = max(owners.trained_parameters, trained)
        # When a short job ends, its optimizer may be gone while its model is still there.
        if (is_trained or not stepped) and trained > most:
            main_model, most = root, trained
    if main_model is not None:
        with warn_on_failure("store the model's config"):
            owners.model = describe_model(main_model)
    for optimizer in optimizers:
        _add_optimizer(owners, optimizer, names)
    return owners


def _add_optimizer(owners: Owners, optimizer: torch.optim.Optimizer, names: dict[int, str]) -> None:
    for index, (parameter, state) in enumerate(list(optimizer.state.items())):
        if isinstance(state, dict):
            name = names.get(id(parameter), f"group {index}")
            for key, value in state.items():
                owners.add(value, categories.OPTIMIZER_STATE, f"{name}.{key}")


def _add_engine(owners: Owners, engine: Any) -> None:
    wrapper = vars(engine).get("optimizer")
    attributes = vars(wrapper) if wrapper is not None else {}
    for category, names in _WRAPPER_BUFFERS.items():
        for name in names:
            owners.add(attributes.get(name), category, name.rpartition("__")[2])
    buckets = attributes.get("ipg_buckets") or {}
    owners.add([getattr(bucket, "buffer", None) for bucket in buckets.values()], categories.COMM_BUFFER, "ipg_buckets")
    config = vars(engine).get("_config")
    if config is not None and owners.deepspeed_config is None:
        batch = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
        owners.deepspeed_config = {**config._param_dict, **{key: getattr(config, key) for key in batch}}
        owners.engine_config_object = config._param_dict


def _add_model(owners: Owners, model: torch.nn.Module, names: dict[int, str]) -> int:
    """Adds the model's tensors, notes its parameters' names, and returns how many elements it trains."""
    trained = 0
    for name, parameter in model.named_parameters():
        name = names.setdefault(id(parameter), name.removeprefix("module."))
        sharded = hasattr(parameter, "ds_tensor")
        owners.add(getattr(parameter, "ds_tensor", None), categories.PARAMETER, name)
        if not hasattr(parameter, "_local_shard"):  # FSDP 1 swaps a shard and its whole in one parameter.
            owners.add(parameter, categories.PARAMETER_GATHERED if sharded else categories.PARAMETER, name)
        owners.add(parameter.grad if parameter.is_leaf else None, categories.GRADIENT, f"{name}.grad")
        if parameter.requires_grad:
            trained += getattr(parameter, "ds_numel", parameter.numel())
    for name, buffer in model.named_buffers():
        owners.add(buffer, categories.PARAMETER, name.removeprefix("module."))
    return trained
