"""ZeRO-3's gathered weights, for a model of four equal ones."""

from dataclasses import replace

import pytest

from tests.whatif.jobs import JOB
from tracekit.whatif.blocks import GATHERED, BlockHistory, MicroStep, new_blocks
from tracekit.whatif.state.gathering import gathered

ELEMENTS = 1000
WEIGHT = 2 * ELEMENTS
PASS = MicroStep(0, 100, 200, None, (), False, tuple((made, WEIGHT) for made in (120, 140, 160, 180)))
SHARDED = replace(JOB, parameters=4 * ELEMENTS, world_size=2, zero_stage=3, stage3_max_live_parameters=10**9)


def weights_held(at, first=False, **settings):
    blocks = new_blocks(GATHERED, list(gathered(PASS, replace(SHARDED, **settings), first)))
    held = blocks.filter(blocks["start"] <= at, blocks["end"] > at)
    return {category: size / WEIGHT for category, size in BlockHistory(held, ()).peak()[1].items()}


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({}, 4),
        ({"stage3_max_reuse_distance": 2 * ELEMENTS}, 2),
        ({"stage3_max_reuse_distance": 0}, 0),
        ({"first": True}, 0),
        ({"first": True, "stage3_max_reuse_distance": 0, "saves_gathered_weights": True}, 4),
    ],
)
def test_weights_stay_from_forward_into_backward(settings, kept):
    assert weights_held(99, **settings).get("parameter_gathered", 0) == kept


def test_prefetching_runs_ahead_in_flat_buffers_and_copies_out_a_whole_one():
    assert weights_held(1, stage3_prefetch_bucket_size=2 * ELEMENTS) == {"comm_buffer": 4, "parameter_gathered": 2}


def test_prefetching_stops_at_the_limit_of_live_parameters():
    limits = {"stage3_max_reuse_distance": 0, "stage3_max_live_parameters": 2 * ELEMENTS}
    assert weights_held(0.1, stage3_prefetch_bucket_size=2 * ELEMENTS, **limits) == {
        "comm_buffer": 2,
        "parameter_gathered": 2,
    }
