"""A diff of several ranks tells a late rank from collectives that take longer."""

import re

import pytest
from pytest import approx

import tracekit
from tests.builders import FIXTURES, findings
from tests.queued import Queued
from tests.timed import ZERO3_HOOK, codes
from tracekit.vocabulary import step_parts

RANKS = 4
DELAYS = {
    "data_loading": lambda trace, length: trace.load(length),
    "compute": lambda trace, length: (trace.run(length), trace.wait()),
    "allocator": lambda trace, length: trace.host("cudaMalloc", length, "cuda_runtime"),
    "other": lambda trace, length: trace.host("save_samples", length, "user_annotation"),
}
IN_TURN = (0, 1, 2, 3)


def job(folder, late=(None,) * 4, by=100, part="other", compute=50, transfer=5, gathers=False, ranks=range(RANKS)):
    """In each step the rank that `late` names is late `by` so long, and the others wait for it in a collective."""
    for rank in ranks:
        trace = Queued(rank, RANKS)
        for late_rank in late:
            with trace.in_step():
                if late_rank == rank:
                    DELAYS[part](trace, by)
                collective = transfer + (0 if late_rank in (rank, None) else by)
                if gathers:
                    trace.host(ZERO3_HOOK, 0.01)
                    trace.run(collective, "c10d::_allgather_base_", name="ncclDevKernel_AllGather")
                trace.run(compute)
                if not gathers:
                    trace.all_reduce(collective, after=7)
                trace.wait()
        trace.save(folder, f"rank{rank}.json")
    return folder


def compared(*folders):
    return tracekit.diff(*(tracekit.analyze(folder, jobs=1) for folder in folders))


def diffed(folder, a, b):
    return compared(job(folder / "a", **a), job(folder / "b", **b))


@pytest.mark.slow
@pytest.mark.parametrize("part", DELAYS)
@pytest.mark.parametrize("rank", [0, 3])
def test_the_late_rank_comes_first_with_what_it_does(tmp_path, part, rank):
    result = diffed(tmp_path, {}, {"late": [rank] * 4, "part": part})
    found = findings(result)["straggler"]
    assert (codes(result)[0], found["rank"]) == ("straggler", rank)
    assert re.search(f"100 ms a step more .*{step_parts.in_words(part)}", found["evidence"])
    assert "exposed-communication" not in codes(result)
    assert result.to_dict()["time"]["by_part"][part] == approx(100, abs=0.1)


@pytest.mark.slow
def test_a_rank_that_is_no_longer_late_shows_what_it_saved(tmp_path):
    result = diffed(tmp_path, {"late": [2] * 4, "part": "data_loading"}, {})
    assert (result.regression, codes(result)) == (False, [])
    assert result.to_dict()["time"]["by_part"] == approx({"data_loading": -100})


@pytest.mark.slow
@pytest.mark.parametrize("gathers", [False, True])
def test_ranks_that_take_turns_are_not_blamed_on_collectives(tmp_path, gathers):
    result = diffed(tmp_path, {"gathers": gathers}, {"late": IN_TURN, "gathers": gathers})
    assert codes(result) == ["straggler"]
    assert "take turns" in findings(result)["straggler"]["title"]


@pytest.mark.slow
@pytest.mark.parametrize("late", [[1] * 4, IN_TURN])
def test_lateness_too_small_for_one_run_to_raise_is_still_the_cause_of_a_change(tmp_path, late):
    result = diffed(tmp_path, {"compute": 1000}, {"compute": 1000, "late": late, "by": 60})
    assert codes(result) == ["straggler"]


@pytest.mark.slow
@pytest.mark.parametrize("late", [[1] * 4, IN_TURN])
def test_a_rank_that_was_as_late_before_is_no_cause(tmp_path, late):
    result = diffed(tmp_path, {"late": late}, {"late": late, "transfer": 305})
    assert codes(result) == ["exposed-communication"]
    assert findings(result)["exposed-communication"]["fix"].startswith("check the links")


@pytest.mark.slow
@pytest.mark.parametrize("late", [[1] * 4, IN_TURN])
def test_a_late_rank_and_a_slower_network_each_get_their_share(tmp_path, late):
    result = diffed(tmp_path, {}, {"late": late, "transfer": 305})
    assert codes(result) == ["exposed-communication", "straggler"]
    assert "(75% of the change)" in findings(result)["exposed-communication"]["title"]
    assert "(25% of the change)" in findings(result)["straggler"]["title"]


def test_one_waiting_rank_asks_for_the_others_and_advises_no_accumulation(tmp_path):
    result = diffed(tmp_path, {"ranks": [0]}, {"ranks": [0], "late": [2] * 4})
    fix = findings(result)["exposed-communication"]["fix"]
    assert "all ranks" in fix.splitlines()[0]
    assert "reduction" not in fix


@pytest.mark.slow
def test_a_slower_rank_that_keeps_no_step_with_the_others_still_gives_the_step_time(tmp_path):
    job(tmp_path / "b", ranks=[0], compute=10, transfer=190)
    job(tmp_path / "b", ranks=[1, 2, 3])
    result = compared(job(tmp_path / "a"), tmp_path / "b")
    assert result.to_dict()["time"]["after_ms"] == approx(200, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(("case", "says"), [("ranks-slow-loader", "Rank 2"), ("ranks-pauses", "log_samples")])
def test_real_late_ranks(case, says):
    result = compared(FIXTURES / "ranks-even", FIXTURES / case)
    found = findings(result)["straggler"]
    assert codes(result)[0] == "straggler"
    assert says in found["title"] + found["evidence"]
    assert "no_sync" not in str(result)
