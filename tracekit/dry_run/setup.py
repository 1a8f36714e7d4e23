"""Sets a model and its batch up with a job's settings."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch.utils._pytree import tree_map_only

from tracekit.dry_run import adapters, models
from tracekit.dry_run.batches import MadeUpBatch, example_batch
from tracekit.dry_run.sizes import bytes_of
from tracekit.dry_run.tensors import DryRunError
from tracekit.evidence.model import Model, ModelConfig, OwnModule, has_example_inputs
from tracekit.evidence.plan import Assumption
from tracekit.scenario import Scenario
from tracekit.settings import BF16, EAGER, FP32, MIXED, NF4, SDPA
from tracekit.vocabulary.frameworks import DEEPSPEED

_RECURRENT = Assumption(
    "On a GPU, cuDNN runs the recurrent layers, and keeps more than a dry run shows. No fit is promised.",
    rules_out_a_fit=True,
)


class Setup:
    """A model on the meta device, ready to train. `settings` has those of the job's that were applied to it."""

    def __init__(self, source: Model, job: Scenario) -> None:
        self._job = job
        self.assumptions: list[Assumption] = []
        precision = job.precision or _own_precision(source)
        self.settings: dict[str, bool | int | str] = {"precision": precision}
        # DeepSpeed and FSDP keep the 32-bit weights of mixed precision to themselves, and give the passes 16-bit ones.
        self._is_cast_by_engine = precision != FP32 and (job.framework == DEEPSPEED or job.fsdp)
        self._dtype = torch.bfloat16 if precision == BF16 or self._is_cast_by_engine else torch.float32
        self.model = self._built(source)
        self.uses_trainer = isinstance(self.model, transformers.PreTrainedModel)
        # The Trainer uses autocast with 16-bit weights too, unless DeepSpeed runs the job.
        wants_autocast = precision == MIXED or (self.uses_trainer and precision == BF16)
        self.uses_autocast = wants_autocast and job.framework != DEEPSPEED
        if self.uses_trainer:
            self._set_up_as_the_trainer_does()
        elif job.attention:
            raise DryRunError("attention can be chosen only in a transformers model", "Leave attention out")
        self._add_adapters()
        if any(isinstance(module, torch.nn.RNNBase) for module in self.model.modules()):
            self.assumptions.append(_RECURRENT)
        self.loss_of = source.loss if isinstance(source, OwnModule) else None
        self.follows_length = self.follows_batch = False  # Nothing says how example inputs are used.
        self.make_batch = self._example_batch(source) if has_example_inputs(source) else self._made_up_batch()

    @property
    def _changes_types(self) -> bool:
        """Whether the user's module is cast. Left alone, it may mix types."""
        return self._job.precision is not None or self._is_cast_by_engine

    def _built(self, source: Model) -> Any:
        if isinstance(source, ModelConfig):
            return models.from_config(source.document, self._dtype, self._job.attention, self.assumptions).train()
        model = models.copy_without_weights(source.module).train()
        return model.to(self._dtype) if self._changes_types else model

    def _set_up_as_the_trainer_does(self) -> None:
        model, job = self.model, self._job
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
        self.settings["attention"] = SDPA if model.config._attn_implementation == SDPA else EAGER
        self.settings["checkpointing"] = bool(model.is_gradient_checkpointing)

    def _add_adapters(self) -> None:
        job = self._job
        if job.lora_rank:
            # peft makes adapters in 32 bits. An engine casts them, unless zero.Init has built the model.
            is_cast = self._is_cast_by_engine and job.zero_stage < 3
            adapters.add_lora(self.model, job.lora_rank, self._dtype if is_cast else torch.float32)
        if job.zero_stage == 3:
            adapters.keep_inputs_of_frozen_layers(self.model)
        if job.quantization == NF4:
            adapters.quantise(self.model)
        if not any(weight.requires_grad for weight in self.model.parameters()):
            raise DryRunError("the model has no weights to train", "Unfreeze some, or set lora_rank")
        self.settings |= {"lora_rank": job.lora_rank or 0, "quantization": job.quantization}

    def _made_up_batch(self) -> Callable[[], Any]:
        job = self._job
        if not self.uses_trainer:
            raise DryRunError("only a transformers model's inputs can be made up", "Give example inputs: inputs=...")
        batch = MadeUpBatch(self.model, job.micro_batch or 1, job.sequence_length, bool(job.padding))
        self.assumptions += batch.assumptions()
        self.follows_length, self.follows_batch = batch.follows_length, not batch.is_contrastive
        self.settings["micro_batch"] = batch.size
        if batch.length:
            self.settings["sequence_length"] = batch.length
        if job.padding is not None:
            self.settings["padding"] = job.padding
        if job.framework != DEEPSPEED:
            return batch.tensors
        # The Trainer casts the inputs to the type of DeepSpeed's weights.
        return lambda: tree_map_only(torch.Tensor, self._cast, batch.tensors())

    def _example_batch(self, source: Any) -> Callable[[], Any]:
        examples, self.settings["micro_batch"] = example_batch(source.inputs, self._job.micro_batch)
        if self._changes_types:
            examples = tree_map_only(torch.Tensor, self._cast, examples)
        return lambda: tree_map_only(torch.Tensor, models.allocated, examples)

    def _cast(self, tensor: Any) -> Any:
        return tensor.to(self._dtype) if tensor.is_floating_point() else tensor


def _own_precision(source: Model) -> str:
    if isinstance(source, ModelConfig):
        return BF16
    narrow = bytes_of(weight for weight in source.module.parameters() if weight.element_size() < torch.float32.itemsize)
    return BF16 if 2 * narrow > bytes_of(source.module.parameters()) else FP32
