"""Predictions against the same jobs, really run with the change."""

from functools import cache

import pytest

from benchmarks import whatif as benchmark

pytestmark = pytest.mark.slow

RUNS = {f"{run['case']} {benchmark.described(run)}": run for run in benchmark.RUNS}
AIMS = {"peak_bytes": 0.02, "reserved_bytes": 0.05}
# These predictions miss the aim. Each is a strict expected failure, so one that is put right must leave the list.
MISSES = {
    "peak_bytes": [
        "zero2-optimizer-peak world_size=8",
        "zero3-llama-1b5 offload_optimizer=cpu",
        "zero3-llama-1b5 offload_optimizer=cpu offload_param=cpu",
        "zero3-llama-1b5 checkpointing=true",
        "oom-zero3-13b checkpointing=true",
        "oom-activations-capped checkpointing=true",
        "oom-buckets reduce_bucket_size=2e7",
        "oom-first-optimizer-step zero_stage=3 world_size=8",
        "oom-logits micro_batch=4",
        "oom-zero3-bucket-capped reduce_bucket_size=1e7",
    ],
    "reserved_bytes": [
        "autocast-gpt2 checkpointing=true",
        "zero3-llama-1b5 world_size=64",
        "zero3-reentrant checkpointing=false",
        "oom-zero3-13b checkpointing=true",
        "oom-activations-capped micro_batch=2 gradient_accumulation_steps=4",
        "oom-buckets reduce_bucket_size=2e7",
        "oom-first-optimizer-step zero_stage=3 world_size=8",
        "oom-gathered stage3_max_reuse_distance=1e9",
        "oom-logits micro_batch=4",
        "oom-logits-capped micro_batch=1 gradient_accumulation_steps=4",
        "oom-neighbour none",
        "oom-state-capped offload_optimizer=cpu",
    ],
}
ANALYSES = {}


@cache
def predicted(name):
    return benchmark.predict(RUNS[name], ANALYSES)


def figures():
    missed = pytest.mark.xfail(strict=True, raises=AssertionError, reason="the prediction misses the aim")
    for name in RUNS:
        for figure in AIMS:
            yield pytest.param(name, figure, marks=[missed] if name in MISSES[figure] else [])


@pytest.mark.parametrize(("name", "figure"), list(figures()))
def test_a_prediction_is_within_the_aim(name, figure):
    assert predicted(name)[figure] == pytest.approx(RUNS[name][figure], rel=AIMS[figure])


@pytest.mark.parametrize("name", [name for name, run in RUNS.items() if not run.get("with_more_memory")])
def test_a_job_that_ran_is_never_said_not_to_fit(name):
    assert predicted(name)["fits"] is not False
