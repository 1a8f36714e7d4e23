"""What a change of stage or of offload asks of the optimizer, which the config or the script may build."""

from __future__ import annotations

from tracekit.vocabulary.notes import on_configs
from tracekit.whatif.configs.draft import Draft, Driver

_TESTED_WITH_ZERO = ("adam", "adamw", "adagrad", "lion", "muon")
_ALLOW_UNTESTED = "zero_allow_untested_optimizer"
_FORCE_CPU_OPTIMIZER = "zero_force_ds_cpu_optimizer"
_TORCH_ADAM = "optimizer.params.torch_adam"
# The Trainer goes through accelerate, which allows any optimizer, and under offload swaps it for Adam.
_THROUGH_ACCELERATE = (Driver.TRAINER, Driver.ACCELERATE)


def fit_optimizer(draft: Draft) -> None:
    now, after, settings = draft.now, draft.after, draft.settings
    named = str(settings["optimizer.type"]).lower() if "optimizer.type" in settings else None
    if after.zero_stage and not now.zero_stage and not settings.get(_ALLOW_UNTESTED):
        is_allowed_for_us = named is None and draft.driver in _THROUGH_ACCELERATE
        if named not in _TESTED_WITH_ZERO and not is_allowed_for_us:
            draft.document[_ALLOW_UNTESTED] = True
            draft.notes.append(on_configs.UNTESTED_OPTIMIZER())
    if after.offload_optimizer and not now.offload_optimizer:
        _move_to_host(draft, is_named=named is not None)
    elif now.offload_optimizer and not after.offload_optimizer and named is None and draft.driver is not Driver.TRAINER:
        draft.notes.append(on_configs.DROP_CPU_ADAM())


def _move_to_host(draft: Draft, is_named: bool) -> None:
    settings = draft.settings
    if is_named:
        if settings.get(_TORCH_ADAM):
            draft.notes.append(on_configs.SLOW_HOST_OPTIMIZER(key=_TORCH_ADAM))
    elif settings.get(_FORCE_CPU_OPTIMIZER) is False:
        draft.notes.append(on_configs.SLOW_HOST_OPTIMIZER(key=_FORCE_CPU_OPTIMIZER))
    elif draft.driver in _THROUGH_ACCELERATE:
        draft.document[_FORCE_CPU_OPTIMIZER] = False
        draft.notes.append(on_configs.KEEPS_ITS_OPTIMIZER())
    else:
        draft.notes.append(on_configs.NEEDS_CPU_ADAM())
