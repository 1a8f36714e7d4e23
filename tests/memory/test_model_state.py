"""The model state that a DeepSpeed job's facts call for."""

import pytest

from tracekit.evidence.job import FactSource, JobFacts
from tracekit.frameworks.deepspeed import sizing
from tracekit.memory.model_state import expected_state
from tracekit.scenario import Scenario
from tracekit.vocabulary.frameworks import DEEPSPEED
from tracekit.whatif.changed_job import changed_scenario


def job_with(optimizer):
    facts = JobFacts(parameters=1000, world_size=1, zero_stage=2, optimizer=optimizer)
    return expected_state(facts.using(FactSource.CONFIG, DEEPSPEED), None).scenario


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


@pytest.mark.parametrize(("optimizer", "moments"), [("FusedAdam", 2), ("FusedLion", 1), ("Unheard", 2), (None, 2)])
def test_the_state_is_that_of_the_jobs_optimizer_or_else_adams(optimizer, moments):
    assert sizing.on_gpu(job_with(optimizer))["optimizer_state"] == 1000 * 4 * moments


def test_offload_that_is_turned_on_leaves_room_for_adam():
    offloaded = changed_scenario(job_with("SGD"), {"offload_optimizer": True})
    assert sizing.on_host(offloaded)["optimizer_state"] == 1000 * 4 * 2
