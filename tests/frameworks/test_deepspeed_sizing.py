"""The model state that DeepSpeed holds for a scenario."""

import pytest

from tracekit.frameworks.deepspeed import sizing
from tracekit.scenario import Scenario


@pytest.mark.parametrize(
    ("options", "gpu", "host"),
    [
        ({"zero_stage": 0}, 16, 0),
        ({"zero_stage": 1}, 4 + 12 / 4, 0),
        ({"zero_stage": 2}, 2 + 14 / 4, 0),
        ({"zero_stage": 3}, 16 / 4, 0),
        ({"zero_stage": 2, "offload_optimizer": True}, 2, 16 / 4),
        ({"zero_stage": 3, "offload_optimizer": True, "offload_param": True}, 0, 20 / 4),
    ],
)
def test_bytes_a_parameter_on_four_ranks(options, gpu, host):
    job = Scenario(parameters=1000, world_size=4, **options)
    assert (sum(sizing.on_gpu(job).values()), sum(sizing.on_host(job).values())) == (1000 * gpu, 1000 * host)


@pytest.mark.parametrize("moments", [0, 1, 2])
def test_the_state_follows_the_scenarios_optimizer(moments):
    job = Scenario(parameters=1000, zero_stage=2, optimizer_moments=moments)
    assert sizing.on_gpu(job)["optimizer_state"] == 1000 * 4 * moments
