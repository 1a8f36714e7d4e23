"""The training loop of a dry run, as transformers' Trainer runs it or as a plain script would."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tracekit.dry_run import models
from tracekit.dry_run.ledger import Ledger
from tracekit.dry_run.repeats import StepInstants
from tracekit.dry_run.setup import Setup
from tracekit.dry_run.sizes import bytes_of
from tracekit.dry_run.tensors import DryRunError
from tracekit.evidence.plan import Assumption
from tracekit.units import format_bytes
from tracekit.vocabulary import phases, simulated

# Weights that get no gradient are worth a note from this share of those that are trained. It is chosen.
_LEAST_IDLE_SHARE = 0.01

_NO_LOSS = Assumption(
    "The model returns no loss, so the mean of its output stands in. A real loss needs more, and no fit is promised.",
    rules_out_a_fit=True,
)


class TrainingLoop:
    """Trains a model that has been set up, and adds to its setup's assumptions."""

    def __init__(self, setup: Setup, ledger: Ledger) -> None:
        self._setup, self._model, self._ledger = setup, setup.model, ledger
        self._optimizer: Any = None
        self._accumulated: dict[int, int] = {}

    def first_step(self) -> StepInstants:
        """Allocates the weights, and takes a step of one pass."""
        ledger = self._ledger
        with ledger.during(phases.SETUP, simulated.WEIGHT):
            self._allocate_weights()
        trained = [weight for weight in self._model.parameters() if weight.requires_grad]
        for weight in trained:
            weight.register_post_accumulate_grad_hook(self._note_gradient)
        # The Trainer asks for the fused step. Left to itself on a GPU, torch takes the multi-tensor one.
        self._optimizer = torch.optim.AdamW(trained, **{"fused" if self._setup.uses_trainer else "foreach": True})
        # Each step asks the GPU whether a graph is being captured, which would make a context on it.
        for check in ("_cuda_graph_capture_health_check", "_accelerator_graph_capture_health_check"):
            setattr(self._optimizer, check, lambda: None)
        start = ledger.now
        self._pass()
        backward_end = ledger.now
        self._note_idle_weights(trained)
        self._optimizer_step()
        return StepInstants(start, backward_end, ledger.now, self._accumulated)

    def later_steps(self, count: int, passes: int) -> None:
        for _ in range(count):
            for _ in range(passes):
                self._pass()
            self._optimizer_step()

    def _allocate_weights(self) -> None:
        made = {}  # A tied weight must stay one tensor.
        for store, key, tensor in list(models.tensor_stores(self._model)):
            if id(tensor) not in made:
                new = models.allocated(tensor)
                is_weight = isinstance(tensor, torch.nn.Parameter)
                made[id(tensor)] = torch.nn.Parameter(new, tensor.requires_grad) if is_weight else new
            store[key] = made[id(tensor)]

    def _pass(self) -> None:
        ledger = self._ledger
        first_block = len(ledger.blocks)
        with ledger.during(phases.BETWEEN, simulated.INPUT):
            batch = self._setup.make_batch()
        with ledger.during(phases.FORWARD):
            loss = self._forward(batch)
        for block in ledger.blocks[first_block:]:
            if block.rule == simulated.WEIGHT_SCRATCH.rule and block.end is None:
                block.rule = simulated.SAVED_WEIGHT_COPY.rule
        with ledger.during(phases.BACKWARD):
            loss.backward()
            del loss

    def _forward(self, batch: Any) -> Any:
        with torch.autocast("cpu", torch.bfloat16, enabled=self._setup.uses_autocast):
            if isinstance(batch, Mapping):
                output = self._model(**batch)
            else:
                output = self._model(*batch) if isinstance(batch, tuple) else self._model(batch)
            if self._setup.loss_of:
                return self._setup.loss_of(output)
        if self._setup.uses_trainer and self._setup.uses_autocast:  # accelerate widens all that the model returns.
            output = tree_map_only(_is_narrow, torch.Tensor.float, output)
        loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
        if isinstance(loss, torch.Tensor):
            return loss.mean() if loss.dim() else loss
        first = next((one for one in tree_leaves(output) if isinstance(one, torch.Tensor) and one.requires_grad), None)
        if first is None:
            raise DryRunError("the model returns nothing that has a gradient", "Give a function for it: loss=...")
        if first.dim() and _NO_LOSS not in self._setup.assumptions:
            self._setup.assumptions.append(_NO_LOSS)
        return first.mean()

    def _note_gradient(self, weight: Any) -> None:
        if block := self._ledger.block_of(weight.grad):
            block.rule = simulated.GRADIENT.rule
            # This instant is left empty, for a later pass to free its own gradient at.
            self._accumulated[block.start] = self._ledger.now
            self._ledger.now += 1

    def _note_idle_weights(self, trained: list[Any]) -> None:
        idle = {weight for weight in trained if weight.grad is None}
        if bytes_of(idle) > _LEAST_IDLE_SHARE * bytes_of(trained):
            name = next(name for name, weight in self._model.named_parameters() if weight in idle)
            text = (
                f"{format_bytes(bytes_of(idle))} of the weights, such as {name}, took no part with these inputs. A job "
                "that uses them, as on images, needs more, so no fit is promised."
            )
            self._setup.assumptions.append(Assumption(text, rules_out_a_fit=True))

    def _optimizer_step(self) -> None:
        with self._ledger.during(phases.OPTIMIZER):
            self._optimizer.step()
            self._optimizer.zero_grad()


def _is_narrow(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in (torch.bfloat16, torch.float16)
