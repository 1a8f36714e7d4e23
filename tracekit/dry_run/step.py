"""Runs a job's first steps without data, and returns them as a plan."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import msgspec
import torch
import transformers

from tracekit.collector import collector_paused
from tracekit.dry_run import autocast, models
from tracekit.dry_run.gpu_kernels import KernelMemory
from tracekit.dry_run.ledger import Ledger
from tracekit.dry_run.loop import TrainingLoop
from tracekit.dry_run.overrides import overriding
from tracekit.dry_run.repeats import second_step
from tracekit.dry_run.setup import Setup
from tracekit.dry_run.sizes import model_sizes
from tracekit.dry_run.tensors import DryRunError, DryTensors
from tracekit.errors import TracekitError
from tracekit.evidence.model import Model, ModelConfig
from tracekit.evidence.plan import Plan, Simulation
from tracekit.scenario import Scenario
from tracekit.settings import FP32
from tracekit.units import MIB
from tracekit.vocabulary import simulated
from tracekit.vocabulary.frameworks import DEEPSPEED

# A model that keeps more than this from its first pass, as in an attribute, is really run for so many more steps.
# They show whether it replaces what it keeps or piles it up.
_MOST_KEPT_BYTES = MIB
_LATER_STEPS = 4
_ERROR_CHARACTERS = 200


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
        if "CUDA" in what:
            remedy = "A dry run has no GPU. Have the model make its tensors on its input's device"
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
    setup = Setup(source, job)
    loop = TrainingLoop(setup, ledger)
    layers = models.layers_of(setup.model)
    config = setup.model.config.get_text_config() if setup.uses_trainer else None
    sizes = model_sizes(type(setup.model).__name__, setup.model, layers, config)
    if (
        job.framework == DEEPSPEED and setup.settings["precision"] != FP32
    ):  # Its buffers have 16 bits, whatever it trains.
        sizes = msgspec.structs.replace(sizes, weight_bytes=torch.bfloat16.itemsize)
    ledger.follow(setup.model, layers)
    tensors = DryTensors(ledger, kernels, may_reach_outside=not isinstance(source, ModelConfig))
    with overriding(chain(kernels.overrides(), autocast.overrides())), tensors:
        first = loop.first_step()
        masks, passes = kernels.masks, min(2, job.gradient_accumulation_steps)
        kept = [block for block in ledger.blocks if first.start <= block.start < first.backward_end and not block.end]
        if sum(block.size for block in kept if block.rule != simulated.WORKSPACE.rule) > _MOST_KEPT_BYTES:
            loop.later_steps(_LATER_STEPS, passes)
        else:
            ledger.blocks += list(second_step(ledger.blocks, first, passes))
        ledger.close()
    simulation = Simulation(
        settings=setup.settings | {"gradient_accumulation_steps": job.gradient_accumulation_steps},
        sizes=sizes,
        masks=masks,
        assumptions=(*setup.assumptions, *tensors.assumptions.values()),
        uses_trainer=setup.uses_trainer,
        follows_length=setup.follows_length,
        follows_batch=setup.follows_batch,
        model_config=source.document if isinstance(source, ModelConfig) else None,
        versions={"torch": str(torch.__version__), "transformers": transformers.__version__},
    )
    frames = [(frame.kind.value, frame.name, frame.file, frame.line) for frame in ledger.stacks.frames]
    return Plan(job=simulation, frames=frames, stacks=ledger.stacks.stacks, blocks=ledger.blocks)
