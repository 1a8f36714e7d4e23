"""The untraced step, and what it says about a trace's gaps."""

import pytest

import tracekit
from tests.builders import FIXTURES
from tests.timed import codes, recorded, step_file, timed, timer_log


def time_of(folder):
    return tracekit.analyze(folder).to_dict()["devices"][0]["time"]


def launch_gaps(trace):
    """Adds 100 ms in which the host issues 50 kernels that take no time."""
    for _ in range(50):
        for _ in range(10):
            trace.host("aten::view", 0.2)
        trace.idle(0.01)
        trace.kernel(0.005)


def test_the_trace_keeps_its_own_figures_beside_the_untraced_step(tmp_path):
    time = time_of(recorded(tmp_path, timed(compute=100), [80] * 20))
    assert time["step_ms"] == pytest.approx(100) == sum(time["by_part"].values())
    assert time["untraced"] == {"steps": 20, "step_ms": 80, "step_ms_range": [80, 80], "mean_ms": 80, "bound_by": None}


def test_warm_up_is_left_out_and_a_pause_moves_only_the_mean(tmp_path):
    time = time_of(step_file(tmp_path, [None, 9000, 300, *[100] * 8, 1700, *[100] * 7]))
    assert (time["steps"], time["step_ms"], time["untraced"]["mean_ms"]) == (16, 100, 200)
    assert time["by_part"]["other"] == time["other_by_cause"]["undivided"] == 100


def test_a_slow_end_of_the_run_counts_for_its_share(tmp_path):
    untraced = time_of(step_file(tmp_path, [100] * 70 + [200] * 30))["untraced"]
    assert (untraced["step_ms"], untraced["step_ms_range"]) == (130, [100, 200])


def test_two_steps_are_too_few(tmp_path):
    assert time_of(step_file(tmp_path / "alone", [None, 80, 80])) is None
    assert time_of(recorded(tmp_path / "traced", timed(), [80, 80]))["untraced"] is None


@pytest.mark.parametrize(("untraced_ms", "bound_by", "found"), [(110, "host", ["host-bound"]), (21, "profiler", [])])
def test_untraced_steps_tell_whose_the_gaps_are(tmp_path, untraced_ms, bound_by, found):
    analysis = tracekit.analyze(recorded(tmp_path, timed(launch_gaps, compute=20), [untraced_ms] * 9))
    document = analysis.to_dict()
    assert (document["devices"][0]["time"]["untraced"]["bound_by"], codes(analysis)) == (bound_by, found)
    assert "perhaps" not in str(document["findings"])


def test_steps_with_a_smaller_input_do_not_clear_the_host(tmp_path):
    folder = recorded(tmp_path, timed(launch_gaps, compute=20), [21] * 9, tokens=[4096] * 7 + [512] * 9)
    assert time_of(folder)["untraced"]["bound_by"] is None
    assert "host-bound" in codes(tracekit.analyze(folder))


def test_a_trace_of_steps_that_the_recorder_did_not_slow_is_another_runs(tmp_path):
    timed(launch_gaps, compute=20).save(tmp_path, "rank0.trace.json")
    assert time_of(step_file(tmp_path, [21] * 16))["untraced"]["bound_by"] is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "own_clock_ms", "bound_by"), [("steps-zero3", 145.4, "host"), ("steps-late-trace", 53.7, "profiler")]
)
def test_real_jobs_agree_with_their_own_clocks(name, own_clock_ms, bound_by):
    """With no recorder the first job's kernels take 6 of 132 ms, and the second's 32 of 43."""
    untraced = time_of(FIXTURES / name)["untraced"]
    assert (untraced["step_ms"], untraced["bound_by"]) == (pytest.approx(own_clock_ms, rel=0.03), bound_by)


def test_the_screen_gives_both_steps(tmp_path, cli):
    output = cli("analyze", recorded(tmp_path, timed(compute=100), [80] * 20)).output
    assert "A step takes 100 ms (3 steps) in the trace, and 80 ms outside it (20 steps)" in output


def test_a_logs_timers_still_divide_the_step_of_a_recording_without_a_trace(tmp_path):
    timer_log(step_file(tmp_path, [360] * 20) / "job.log", fwd=100, bwd=200, step=50)
    time = tracekit.analyze(tmp_path).to_dict()["devices"][0]["time"]
    assert (time["by_timer"], time["untraced"]["step_ms"]) == ({"fwd": 100, "bwd": 200, "step": 50}, 360)
