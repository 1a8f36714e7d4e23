"""Jobs that several test files predict from. A fixture is analysed once, however many tests ask for it."""

from functools import cache

import tracekit
from tests.builders import FIXTURES
from tracekit.frameworks.deepspeed.definition import STATE_MODEL
from tracekit.scenario import Scenario

BILLION = 10**9
JOB = Scenario(
    STATE_MODEL, BILLION, tokens=8192, micro_batch=8, sequence_length=1024, zero_stage=2, reduce_bucket_size=BILLION
)


@cache
def analysed(name):
    """Returns the analysis of a folder or a file among the fixtures."""
    return tracekit.analyze(FIXTURES / name)


def snapshot_alone(case):
    """Returns the analysis of a fixture's snapshot, without its config, log or sidecar."""
    return analysed(f"{case}/rank0.snapshot.pickle.gz")
