"""Sets a model and its batch up with a job's settings."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch.utils._pytree import tree_leaves, tree_map_only

from tracekit.dry_run import adapters, models
from tracekit.dry_run.batches import MadeUpBatch
from tracekit.dry_run.ledger import Ledger
from tracekit.dry_run.loop import TrainingLoop, allocated
from tracekit.dry_run.sizes import bytes_of
from tracekit.dry_run.tensors import DryRunError
from tracekit.evidence.model import Model, ModelConfig
from tracekit.evidence.plan import Assumption
from tracekit.scenario import Scenario
from tracekit.settings import BF16, EAGER, FP32, MIXED, NF4, SDPA
from tracekit.vocabulary.frameworks import DEEPSPEED


def prepared(source: Model, job: Scenario, ledger: Ledger) -> TrainingLoop:
    """Builds the model with the job's settings, and returns the loop that trains it."""
    assumptions: list[Assumption] = []
    precision = job.precision or _own_precision(source)
    # DeepSpeed and FSDP keep the 32-bit weights of mixed precision to themselves, and give the passes 16-bit ones.
    is_cast_by_engine = precision != FP32 and (job.framework == DEEPSPEED or job.fsdp)
    dtype = torch.bfloat16 if precision == BF16 or is_cast_by_engine else torch.float32
    if isinstance(source, ModelConfig):
        model = models.from_config(source.document, dtype, job.attention, assumptions)
    else:
        model = models.copy_without_weights(source.module)
        if job.precision or is_cast_by_engine:
            model.to(dtype)
    uses_trainer = isinstance(model, transformers.PreTrainedModel)
    settings: dict[str, bool | int | str] = {"precision": precision}
    if uses_trainer:
        settings |= _set_up_as_the_trainer_does(model, job)
    elif job.attention:
        raise DryRunError("attention can be chosen only in a transformers model", "Leave attention out")
    if job.lora_rank:
        # peft makes adapters in 32 bits. An engine casts them, unless zero.Init has built the model.
        adapters.add_lora(model, job.lora_rank, dtype if is_cast_by_engine and job.zero_stage < 3 else torch.float32)
    if job.zero_stage == 3:
        adapters.keep_inputs_of_frozen_layers(model)
    if job.quantization == NF4:
        adapters.quantise(model)
    if not any(weight.requires_grad for weight in model.parameters()):
        raise DryRunError("the model has no weights to train", "Unfreeze some, or set lora_rank")
    settings |= {"lora_rank": job.lora_rank or 0, "quantization": job.quantization}
    if isinstance(source, ModelConfig) or source.inputs is None:
        make_batch = _made_up_batch(model, job, settings, assumptions)
    else:
        make_batch = _example_batch(source.inputs, dtype if job.precision or is_cast_by_engine else None, settings)
    uses_autocast = job.framework != DEEPSPEED and (precision == MIXED or (uses_trainer and precision == BF16))
    loss = None if isinstance(source, ModelConfig) else source.loss
    return TrainingLoop(model.train(), make_batch, loss, uses_trainer, uses_autocast, settings, assumptions, ledger)


def _own_precision(source: Model) -> str:
    if isinstance(source, ModelConfig):
        return BF16
    narrow = bytes_of(weight for weight in source.module.parameters() if weight.element_size() < torch.float32.itemsize)
    return BF16 if 2 * narrow > bytes_of(source.module.parameters()) else FP32


def _set_up_as_the_trainer_does(model: Any, job: Scenario) -> dict[str, bool | int | str]:
    """Turns the cache off and checkpointing on, and returns the settings that the model then has."""
    for config in (model.config, model.config.get_text_config()):
        config.use_cache = False
        # A script takes these from its tokenizer where the config has none.
        for token in ("pad_token_id", "decoder_start_token_id"):
            if getattr(config, token, None) is None:
                setattr(config, token, 0)
    if job.attention and model.config._attn_implementation != job.attention:
        model.set_attn_implementation(job.attention)
    elif model.config._attn_implementation not in (SDPA, EAGER):
        model.set_attn_implementation(SDPA)  # It stands in for other fused kernels, which need a GPU.
    if job.checkpointing:
        if not model.supports_gradient_checkpointing:
            raise DryRunError(f"{type(model).__name__} does not support checkpointing", "Leave checkpointing out")
        model.gradient_checkpointing_enable({"use_reentrant": False})
    attention = SDPA if model.config._attn_implementation == SDPA else EAGER
    return {"attention": attention, "checkpointing": bool(model.is_gradient_checkpointing)}


def _made_up_batch(
    model: Any, job: Scenario, settings: dict[str, bool | int | str], assumptions: list[Assumption]
) -> Callable[[], Any]:
    if not isinstance(model, transformers.PreTrainedModel):
        raise DryRunError("only a transformers model's inputs can be made up", "Give example inputs: inputs=...")
    batch = MadeUpBatch(model, job.micro_batch or 1, job.sequence_length, bool(job.padding))
    assumptions += batch.assumptions()
    settings["micro_batch"] = batch.size
    if batch.length:
        settings["sequence_length"] = batch.length
    if job.padding is not None:
        settings["padding"] = job.padding
    if job.framework != DEEPSPEED:
        return batch.tensors
    # The Trainer casts the inputs to the type of DeepSpeed's weights.
    return lambda: _on_device(batch.tensors(), model.dtype, must_copy=False)


def _example_batch(inputs: Any, dtype: Any, settings: dict[str, bool | int | str]) -> Callable[[], Any]:
    examples = tree_map_only(torch.Tensor, models.detached_copy, inputs)
    first = next((leaf for leaf in tree_leaves(examples) if isinstance(leaf, torch.Tensor) and leaf.dim()), None)
    if first is None:
        raise DryRunError("the example inputs hold no tensor", "Give tensors, alone or in a tuple or a dict")
    settings["micro_batch"] = first.shape[0]
    return partial(_on_device, examples, dtype, must_copy=True)


def _on_device(batch: Any, dtype: Any, must_copy: bool) -> Any:
    def moved(tensor: Any) -> Any:
        tensor = allocated(tensor) if must_copy else tensor
        return tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor

    return tree_map_only(torch.Tensor, moved, batch)
