"""-v shows the decisions, and an error of the predictor is never lost."""

import json

import pytest

from tests.builders import FIXTURES
from tracekit.fixes import pricing

FAILED = FIXTURES / "oom-buckets"


@pytest.mark.slow
@pytest.mark.parametrize("words", [("-v", "analyze"), ("analyze", "-v")])
def test_decisions_go_to_standard_error_and_leave_the_answer_alone(cli, words):
    verbose, quiet = cli(*words, FAILED, "--json"), cli("analyze", FAILED, "--json")
    assert (verbose.stdout, quiet.stderr) == (quiet.stdout, "")
    assert "zero_stage is 2, from the config" in verbose.stderr
    assert "the cause is comm_buffers" in verbose.stderr
    assert "with {'reduce_bucket_size'" in verbose.stderr


@pytest.mark.slow
@pytest.mark.parametrize("jobs", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_each_ranks_decisions_are_shown_once(cli, jobs):
    lines = cli("analyze", FIXTURES / "zero2-ranks", "-v", "--jobs", jobs).stderr.splitlines()
    ranks = [line.split(": ")[1].split(",")[0] for line in lines if "zero_stage is" in line]
    assert ranks == [f"rank {rank}" for rank in range(len(list((FIXTURES / "zero2-ranks").glob("*.pickle*"))))]


def test_a_crash_of_the_predictor_costs_only_the_figures_and_is_told(cli, monkeypatch):
    monkeypatch.setattr(pricing, "price_settings", lambda *_: 1 / 0)
    result = cli("analyze", FAILED, "--json", "-v")
    report = json.loads(result.stdout)
    assert report["devices"][0]["oom"]["cause"] == "comm_buffers"
    assert any("ZeroDivisionError" in note for note in report["notes"])
    assert "Traceback" in result.stderr
