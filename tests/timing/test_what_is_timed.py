"""A step time is given only for work that was recorded, and is divided only as far as its source can tell."""

import pytest

import tracekit
from tests.builders import FIXTURES, first_device, notes
from tests.queued import queued
from tests.timed import timer_log
from tracekit.formats import TRACE_CUT


def test_a_trace_of_the_profilers_own_calls_has_no_step_time():
    result = tracekit.analyze(FIXTURES / "field/trace-without-operators")
    assert first_device(result)["time"] is None
    assert "no operators and no kernels" in notes(result)
    assert "profile_memory" not in str(result)


def test_steps_in_which_nothing_ran_pass_no_gate_on_step_time(cli, tmp_path):
    path = queued(lambda trace: trace.idle(5)).save(tmp_path)
    assert cli("analyze", path, "--fail-on", "step-time=100ms").exit_code == 2


def test_an_empty_step_does_not_lower_the_mean(tmp_path):
    trace = queued(lambda trace: (trace.run(100), trace.wait())).repeat(lambda trace: trace.idle(1), count=1)
    time = first_device(trace.analyze(tmp_path))["time"]
    assert (time["steps"], time["step_ms"]) == (3, pytest.approx(100, abs=0.1))
    assert [step["reason"] for step in time["left_out"]] == ["no operator or kernel ran"]


def cut_after(whole_steps):
    trace = queued(lambda trace: (trace.run(100), trace.wait()), whole_steps)
    with trace.in_step():
        trace.run(10)
        trace.wait()
        trace.host(TRACE_CUT, 0, "user_annotation")
    return trace


def test_a_step_that_the_recorder_cut_short_is_left_out(tmp_path):
    result = cut_after(2).analyze(tmp_path)
    time = first_device(result)["time"]
    assert (time["steps"], time["step_ms"]) == (2, pytest.approx(100, abs=0.1))
    assert [step["reason"] for step in time["left_out"]] == ["the trace ends inside it"]
    assert "max-events" not in notes(result)


def test_a_trace_that_ends_inside_its_only_step_has_no_step_time(tmp_path):
    result = cut_after(0).analyze(tmp_path)
    assert first_device(result)["time"] is None
    assert "before a step was over" in notes(result)


def rows(screen):
    return {words[0]: words[1:] for line in str(screen).splitlines() if (words := line.split())}


def test_a_logs_step_is_shown_by_its_timers_and_is_not_called_idle(tmp_path):
    result = tracekit.analyze(timer_log(tmp_path / "job.log", fwd=100, bwd=200, step=50))
    time = first_device(result)["time"]
    assert time["by_timer"] == {"fwd": 100, "bwd": 200, "step": 50}
    assert sum(time["by_part"].values()) == time["step_ms"] == 350
    assert {cause: length for cause, length in time["other_by_cause"].items() if length} == {"undivided": 350}
    assert [rows(result)[timer][0] for timer in ("forward", "backward", "optimizer")] == ["100", "200", "50"]
    assert "GPU idle" not in str(result)


def test_two_logs_are_compared_by_their_timers(tmp_path):
    screen = rows(tracekit.diff(timer_log(tmp_path / "a.log"), timer_log(tmp_path / "b.log", bwd=500)))
    assert screen["backward"][:3] == ["200", "500", "+300"]
    assert "GPU" not in screen
