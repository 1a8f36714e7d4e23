"""What a verdict says to do first, and that it does not contradict itself."""

import pytest

import tracekit
from tests.builders import FIXTURES, GIB, MIB, oom_log
from tests.oom.jobs import LINEAR, Failure, Job, in_model, main, trained_job

# Each warning's words, and those of a fix that it speaks against.
OPPOSITES = {"checkpointing": "checkpointing", "offload": "offload", "smaller batch": "micro-batch"}


def assert_is_consistent(failure):
    lines, fixes = failure.finding["fix"].splitlines(), failure.oom["fixes"]
    assert [line[: len(fix["fix"])] for line, fix in zip(lines, fixes, strict=True)] == [fix["fix"] for fix in fixes]
    assert fixes[0]["fits"] is not False
    for warning, advice in OPPOSITES.items():
        assert not (warning in failure.finding["wont_help"] and advice in failure.finding["fix"])


@pytest.mark.slow
@pytest.mark.parametrize("case", ["oom-buckets", "oom-state-capped", "oom-leak", "failing-segmentation"])
def test_the_fixes_are_those_of_the_screen(case):
    assert_is_consistent(Failure(tracekit.analyze(FIXTURES / case)))


def test_a_logs_fix_has_nulls_for_its_figures(tmp_path):
    failure = Failure(tracekit.analyze(oom_log(tmp_path, allocated="50.00 GiB", cached="29.00 GiB")))
    assert_is_consistent(failure)
    first = failure.oom["fixes"][0]
    assert "expandable_segments" in first["fix"]
    assert [first[key] for key in ("set", "saves_bytes", "peak_bytes", "fits")] == [{}, None, None, None]


@pytest.mark.parametrize("size", [20 * GIB, 1000 * GIB])
def test_what_is_known_not_to_fit_never_comes_first(tmp_path, size):
    job = trained_job()
    job.free(job.alloc(MIB, main(59)), main(59))
    failure = job.fail(tmp_path, in_model(9, LINEAR), size)
    assert False in [fix["fits"] for fix in failure.oom["fixes"]]
    assert_is_consistent(failure)


@pytest.mark.slow
def test_no_grad_is_not_advised_for_a_trained_call_whose_hook_keeps_tensors(tmp_path):
    job = trained_job()
    for _ in range(8):
        saved = job.forward()
        for line in range(11, 17):
            job.alloc(200 * MIB, in_model(line))
        job.update(job.backward(saved))
    failure = job.fail(tmp_path, in_model(1, LINEAR))
    assert failure.blame == ("training", "kept_outputs")
    assert "no_grad" not in failure.finding["fix"]
    assert "retain_graph" not in failure.finding["fix"]


def test_no_grad_is_not_advised_for_the_first_training_pass_after_an_evaluation(tmp_path):
    job = Job()
    job.build()
    job.evaluate(2)
    job.forward(size=400 * MIB)
    failure = job.fail(tmp_path, in_model(1, LINEAR), 400 * MIB)
    assert failure.blame == ("training", None)
    assert "no_grad" not in failure.finding["fix"]


def test_passes_that_a_later_backward_may_use_get_a_condition_and_no_promise(tmp_path):
    job = Job()
    job.build()
    for _ in range(4):
        job.forward(size=100 * MIB)
    first = job.fail(tmp_path, in_model(1, LINEAR), 100 * MIB).oom["fixes"][0]
    assert first["fix"].startswith("if no gradient has to pass")
    assert first["fits"] is None


def test_a_constructors_own_tensors_are_not_taken_for_weights(tmp_path):
    job, constructor = Job(), main(40, "/job/train.py:__init__:17")
    job.alloc(8 * GIB, constructor)
    failure = job.fail(tmp_path, constructor, 8 * GIB)
    assert (failure.blame, failure.oom["inferred"]) == (("setup", None), True)
    assert failure.first_fix.startswith("if it is data")


@pytest.mark.slow
def test_a_change_that_does_not_fit_is_not_advised_alone():
    analysis = tracekit.analyze(FIXTURES / "opt-offload")
    short, roomy = (analysis.whatif(offload_optimizer="none", capacity=size).to_dict() for size in ("12GiB", "40GiB"))
    assert (short["fits"], roomy["fits"]) == (False, True)
    assert ["only with another" in one["fix"]["claim"] for one in (short, roomy)] == [True, False]


@pytest.mark.slow
def test_one_rank_is_not_told_to_shard_its_weights():
    finding = tracekit.diff(FIXTURES / "time-zero2-offload", FIXTURES / "time-zero2").to_dict()["findings"][0]
    assert "offload the optimizer" in finding["fix"]
    assert "ZeRO-3" not in finding["fix"]


@pytest.mark.slow
def test_no_fix_wins_back_more_than_the_step_lost():
    diff = tracekit.diff(FIXTURES / "ranks-even", FIXTURES / "ranks-pauses").to_dict()
    assert 0 < diff["findings"][0]["fixes"][0]["saves_ms"] <= diff["time"]["step_delta_ms"] + 0.01


def test_a_diff_opens_by_saying_that_the_failure_is_gone(cli):
    first_line = cli("diff", FIXTURES / "oom-buckets", FIXTURES / "oom-buckets-fixed").stdout.splitlines()[0]
    assert first_line.endswith("only A fails")
