"""Finds the ends of a job's optimizer steps without touching its loop."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tracekit.record.attach import harmless, when_imported


class StepHooks:
    def __init__(self, on_step: Callable[[], None]) -> None:
        self._on_step = on_step
        self._undo: list[Callable[[], object]] = []
        self._leader: Callable[[], object] = lambda: None
        self._engine_exists = False

    def install(self) -> None:
        self._undo.append(register_optimizer_step_post_hook(self._after_optimizer).remove)
        when_imported("deepspeed.runtime.engine", self._wrap_engine)

    def remove(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _leads(self, stepper: object) -> bool:
        """Of several optimizers or engines, the first one's steps are the job's."""
        if self._leader() is None:
            self._leader = weakref.ref(stepper)
        return self._leader() is stepper

    def _after_optimizer(self, optimizer: object, *_: object) -> None:
        if not self._engine_exists and not torch.compiler.is_compiling() and self._leads(optimizer):
            self._on_step()

    def _wrap_engine(self, module: ModuleType) -> None:
        """DeepSpeed steps its inner optimizer once for each group, and some releases do so in set-up."""
        if not self._undo:
            return
        engine, hooks = module.DeepSpeedEngine, self
        build, step = engine.__init__, engine.step

        @functools.wraps(build)
        def build_noted(self: Any, *args: Any, **kwargs: Any) -> None:
            hooks._engine_exists = True
            build(self, *args, **kwargs)

        @functools.wraps(step)
        def step_noted(self: Any, *args: Any, **kwargs: Any) -> Any:
            before = _real_steps(self)
            result = step(self, *args, **kwargs)
            with harmless("count a step"):
                if _real_steps(self) != before and hooks._leads(self):
                    hooks._on_step()
            return result

        engine.__init__, engine.step = build_noted, step_noted
        self._undo += [lambda: setattr(engine, "__init__", build), lambda: setattr(engine, "step", step)]


def _real_steps(engine: Any) -> int:
    """Without those that an fp16 overflow skipped."""
    return int(getattr(engine, "global_steps", 0) - getattr(engine, "skipped_steps", 0))
