"""How settings are ranked where there is no trace to time them by."""

from __future__ import annotations

import math

from tracekit.whatif.scenario import Scenario
from tracekit.whatif.step_time import volumes

# Each is how many times as long a step becomes. They are rounded from a Llama of 0.7B parameters on one H100, but for
# those of ZeRO-3, which are chosen.
_CHECKPOINTING = 1.25
_TWICE_THE_PASSES = 1.1
_TWICE_THE_PASSES_THAT_MOVE_STATE = 1.3
_OFFLOADED_OPTIMIZER, _OFFLOADED_WEIGHTS = 5, 1.1
_PAGEABLE = 1.8
_NVME = 20
_STAGE_3_SHARDED, _STAGE_3_ALONE = 1.25, 1.05


def stated_cost(setup: Scenario) -> float:
    """Returns a number that orders the settings of one job as their step times usually do."""
    is_alone = setup.world_size == 1
    moves_state = setup.offload_optimizer or (volumes.gathers(setup) > 0 and not is_alone)
    per_doubling = _TWICE_THE_PASSES_THAT_MOVE_STATE if moves_state else _TWICE_THE_PASSES
    factors = (
        (per_doubling ** math.log2(setup.gradient_accumulation_steps), True),
        (_CHECKPOINTING, setup.checkpointing),
        (_OFFLOADED_OPTIMIZER, setup.offload_optimizer),
        (_OFFLOADED_WEIGHTS, setup.offload_param),
        (_PAGEABLE, setup.known_value("pin_memory") is False),
        (_NVME, setup.optimizer_on_nvme),
        (_OFFLOADED_WEIGHTS, setup.weights_on_nvme),
        (_STAGE_3_ALONE if is_alone else _STAGE_3_SHARDED, setup.zero_stage == 3),
    )
    return math.prod(factor for factor, applies in factors if applies)
