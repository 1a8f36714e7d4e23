"""The training steps of a dry run, as transformers' Trainer takes them or as a plain loop would."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import msgspec
import torch
import transformers
from torch.utils._pytree import tree_leaves, tree_map_only

from tracekit.collector import collector_paused
from tracekit.dry_run import adapters, autocast, models
from tracekit.dry_run.batches import MadeUpBatch
from tracekit.dry_run.gpu_kernels import KernelMemory
from tracekit.dry_run.ledger import Ledger
from tracekit.dry_run.overrides import overriding
from tracekit.dry_run.repeats import StepInstants, second_step
from tracekit.dry_run.sizes import bytes_of, model_sizes
from tracekit.dry_run.tensors import DryRunError, DryTensors
from tracekit.errors import TracekitError
from tracekit.evidence.model import Model, ModelConfig
from tracekit.evidence.plan import Assumption, Plan, Simulation
from tracekit.scenario import Scenario
from tracekit.settings import BF16, EAGER, FP32, MIXED, NF4, SDPA
from tracekit.units import MIB, format_bytes
from tracekit.vocabulary import phases, simulated
from tracekit.vocabulary.frameworks import DEEPSPEED

# A model that keeps more than this from its first pass, as in an attribute, is really run for so many more steps.
# They show whether it replaces what it keeps or piles it up.
_MOST_KEPT_BYTES = MIB
_LATER_STEPS = 4
# Weights that get no gradient are worth a note from this share of those that are trained. It is chosen.
_LEAST_IDLE_SHARE = 0.01
_ERROR_CHARACTERS = 200

_NO_LOSS = Assumption(
    "The model returns no loss, so the mean of its output stands in. A real loss needs more, and no fit is promised.",
    rules_out_a_fit=True,
)


def dry_run(source: Model, job: Scenario, has_flash_attention: bool) -> Plan:
    """Returns the plan of one process that runs the job's passes and steps AdamW.

    Its settings are those that the run applied. Where the job leaves one as None, that is the model's own value.
    """
    ledger = Ledger()
    try:
        with _undisturbed(), models.without_the_hub():
            return _run(source, job, ledger, KernelMemory(ledger, has_flash_attention))
    except DryRunError as error:
        raise TracekitError(source.name, *error.args) from None
    except Exception as error:  # The model's own code may raise anything.
        what = f"{type(error).__name__}: {' '.join(str(error).split())[:_ERROR_CHARACTERS].rstrip('.')}"
        remedy = "Check the config and the settings. If a real run works, record that instead"
        raise TracekitError(source.name, f"the dry run stopped ({what})", remedy) from error


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Keeps the libraries quiet, and the caller's random numbers, autograd mode and compiler out of the run."""
    disabled = logging.root.manager.disable
    logging.disable()
    try:
        with (
            warnings.catch_warnings(),
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
            torch.compiler.set_stance("force_eager"),
            collector_paused(),  # When it runs is chance, and a tensor in a cycle would be freed by chance.
        ):
            warnings.simplefilter("ignore")
            torch.default_generator.manual_seed(0)
            yield
    finally:
        logging.disable(disabled)


def _run(source: Model, job: Scenario, ledger: Ledger, kernels: KernelMemory) -> Plan:
    loop = _prepared(source, job, ledger)
    layers = models.layers_of(loop.model)
    config = loop.model.config.get_text_config() if loop.uses_trainer else None
    sizes = model_sizes(type(loop.model).__name__, loop.model, layers, config)
    if (
        job.framework == DEEPSPEED and loop.settings["precision"] != FP32
    ):  # Its buffers have 16 bits, whatever it trains.
        sizes = msgspec.structs.replace(sizes, weight_bytes=torch.bfloat16.itemsize)
    ledger.follow(loop.model, layers)
    tensors = DryTensors(ledger, kernels)
    with overriding(chain(kernels.overrides(), autocast.overrides())), tensors:
        first = loop.first_step()
        masks, passes = kernels.masks, min(2, job.gradient_accumulation_steps)
        kept = [block for block in ledger.blocks if first.start <= block.start < first.backward_end and not block.end]
        if sum(block.size for block in kept if block.rule != simulated.WORKSPACE.rule) > _MOST_KEPT_BYTES:
            loop.later_steps(passes)
        else:
            ledger.blocks += list(second_step(ledger.blocks, first, passes))
        ledger.close()
    simulation = Simulation(
        settings=loop.settings | {"gradient_accumulation_steps": job.gradient_accumulation_steps},
        sizes=sizes,
        masks=masks,
        assumptions=(*loop.assumptions, *tensors.assumptions.values()),
        uses_trainer=loop.uses_trainer,
        model_config=source.document if isinstance(source, ModelConfig) else None,
        versions={"torch": str(torch.__version__), "transformers": transformers.__version__},
    )
    frames = [(frame.kind.value, frame.name, frame.file, frame.line) for frame in ledger.stacks.frames]
    return Plan(job=simulation, frames=frames, stacks=ledger.stacks.stacks, blocks=ledger.blocks)


def _prepared(source: Model, job: Scenario, ledger: Ledger) -> TrainingLoop:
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
        tensor = _allocated(tensor) if must_copy else tensor
        return tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor

    return tree_map_only(torch.Tensor, moved, batch)


def _allocated(tensor: Any) -> Any:
    """Returns a tensor like this one that the ledger has seen being made."""
    if not tensor.is_meta:
        return tensor.clone()
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)


@dataclass
class TrainingLoop:
    model: Any
    make_batch: Callable[[], Any]
    loss_of: Callable[[Any], Any] | None
    uses_trainer: bool
    uses_autocast: bool
    settings: dict[str, bool | int | str]
    assumptions: list[Assumption]
    ledger: Ledger
    _optimizer: Any = None
    _accumulated: dict[int, int] = field(default_factory=dict)

    def first_step(self) -> StepInstants:
        """Allocates the weights, and takes a step of one pass."""
        ledger = self.ledger
        with ledger.during(phases.SETUP, simulated.WEIGHT):
            self._allocate_weights()
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        for weight in trained:
            weight.register_post_accumulate_grad_hook(self._note_gradient)
        # The Trainer asks for the fused step. Left to itself on a GPU, torch takes the multi-tensor one.
        self._optimizer = torch.optim.AdamW(trained, **{"fused" if self.uses_trainer else "foreach": True})
        # Each step asks the GPU whether a graph is being captured, which would make a context on it.
        for check in ("_cuda_graph_capture_health_check", "_accelerator_graph_capture_health_check"):
            setattr(self._optimizer, check, lambda: None)
        start = ledger.now
        self._pass()
        backward_end = ledger.now
        self._note_idle_weights(trained)
        self._optimizer_step()
        return StepInstants(start, backward_end, ledger.now, self._accumulated)

    def later_steps(self, passes: int) -> None:
        for _ in range(_LATER_STEPS):
            for _ in range(passes):
                self._pass()
            self._optimizer_step()

    def _allocate_weights(self) -> None:
        made = {}  # A tied weight must stay one tensor.
        for store, key, tensor in list(models.tensor_stores(self.model)):
            if id(tensor) not in made:
                new = _allocated(tensor)
                is_weight = isinstance(tensor, torch.nn.Parameter)
                made[id(tensor)] = torch.nn.Parameter(new, tensor.requires_grad) if is_weight else new
            store[key] = made[id(tensor)]

    def _pass(self) -> None:
        ledger = self.ledger
        first_block = len(ledger.blocks)
        with ledger.during(phases.BETWEEN, simulated.INPUT):
            batch = self.make_batch()
        with ledger.during(phases.FORWARD):
            loss = self._forward(batch)
        for block in ledger.blocks[first_block:]:
            if block.rule == simulated.WEIGHT_SCRATCH.rule and block.end is None:
                block.rule = simulated.SAVED_WEIGHT_COPY.rule
        with ledger.during(phases.BACKWARD):
            loss.backward()
            del loss

    def _forward(self, batch: Any) -> Any:
        with torch.autocast("cpu", torch.bfloat16, enabled=self.uses_autocast):
            if isinstance(batch, Mapping):
                output = self.model(**batch)
            else:
                output = self.model(*batch) if isinstance(batch, tuple) else self.model(batch)
            if self.loss_of:
                return self.loss_of(output)
        if self.uses_trainer and self.uses_autocast:  # accelerate widens all that the model returns.
            output = tree_map_only(_is_narrow, torch.Tensor.float, output)
        loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
        if isinstance(loss, torch.Tensor):
            return loss.mean() if loss.dim() else loss
        first = next((one for one in tree_leaves(output) if isinstance(one, torch.Tensor) and one.requires_grad), None)
        if first is None:
            raise DryRunError("the model returns nothing that has a gradient", "Give a function for it: loss=...")
        if first.dim() and _NO_LOSS not in self.assumptions:
            self.assumptions.append(_NO_LOSS)
        return first.mean()

    def _note_gradient(self, weight: Any) -> None:
        if block := self.ledger.block_of(weight.grad):
            block.rule = simulated.GRADIENT.rule
            # This instant is left empty, for a later pass to free its own gradient at.
            self._accumulated[block.start] = self.ledger.now
            self.ledger.now += 1

    def _note_idle_weights(self, trained: list[Any]) -> None:
        idle = {weight for weight in trained if weight.grad is None}
        if bytes_of(idle) > _LEAST_IDLE_SHARE * bytes_of(trained):
            name = next(name for name, weight in self.model.named_parameters() if weight in idle)
            text = (
                f"{format_bytes(bytes_of(idle))} of the weights, such as {name}, took no part with these inputs. A job "
                "that uses them, as on images, needs more, so no fit is promised."
            )
            self.assumptions.append(Assumption(text, rules_out_a_fit=True))

    def _optimizer_step(self) -> None:
        with self.ledger.during(phases.OPTIMIZER):
            self._optimizer.step()
            self._optimizer.zero_grad()


def _is_narrow(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in (torch.bfloat16, torch.float16)
