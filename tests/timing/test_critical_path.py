import json

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import tracekit
from tests.builders import FIXTURES
from tests.queued import queued


def path_of(work, folder, by="operator"):
    table = queued(work).analyze(folder).critical_path.group_by(by).agg(pl.sum("path_ms").round())
    return dict(table.filter(pl.col("path_ms") > 0).iter_rows())


def test_a_host_that_runs_ahead_is_off_the_path(tmp_path):
    def work(trace):
        trace.run(30, "aten::linear", host=2)
        trace.host("aten::view", 20)
        trace.run(10)
        trace.wait()

    assert path_of(work, tmp_path) == {"aten::linear": 32, "aten::mm": 10}


def test_kernels_that_finish_before_the_next_launch_are_off_the_path(tmp_path):
    def work(trace):
        trace.run(5, "aten::linear")
        trace.host("aten::view", 20)
        trace.run(10)
        trace.wait()

    assert path_of(work, tmp_path) == {"aten::view": 20, "aten::mm": 10}


def test_the_path_follows_an_event_to_a_collective_and_leaves_out_what_that_hides(tmp_path):
    def work(trace):
        trace.run(10, "aten::linear")
        trace.all_reduce(50, after=7)
        trace.run(20, "aten::hidden")
        trace.run(5, "aten::add_", after=20)
        trace.wait()

    assert path_of(work, tmp_path) == {"aten::linear": 10, "c10d::allreduce_": 50, "aten::add_": 5}
    assert path_of(work, tmp_path, "runs_on") == {"stream 7": 15, "stream 20": 50}


def test_the_path_returns_to_the_host_at_a_read_and_crosses_its_threads(tmp_path):
    def work(trace):
        trace.run(10)
        trace.read()
        trace.host("aten::view", 3)
        with trace.in_backward():
            trace.run(20, host=4)
        trace.wait()

    assert path_of(work, tmp_path, "runs_on") == {"stream 7": 30, "host": 3, "autograd thread": 4}


def test_a_launch_that_waits_for_room_in_the_queue_leads_back_to_the_gpu(tmp_path):
    def work(trace):
        trace.run(40, "aten::linear")
        trace.run(2)
        with trace.inside("aten::add_"):
            trace.enqueue(1, blocks=39.99)
        trace.host("aten::view", 10)

    assert path_of(work, tmp_path) == {"aten::linear": 40, "aten::view": 10}


def test_a_kernel_is_charged_to_the_line_that_launched_it(tmp_path):
    def work(trace):
        for function, length in (("encode", 30), ("decode", 10)):
            with trace.in_python("train.py", function, line=length):
                trace.run(length)
        trace.wait()

    assert path_of(work, tmp_path, "line") == {"encode (train.py:30)": 30, "decode (train.py:10)": 10}


STREAMS = st.sampled_from([7, 9, 20])
ACTIONS = st.one_of(
    st.tuples(st.just("run"), st.integers(0, 9), STREAMS, st.none() | STREAMS),
    st.tuples(st.sampled_from(["read", "wait", "idle"]), st.integers(0, 9), st.none(), st.none()),
)


@pytest.mark.slow
@settings(max_examples=15)
@given(st.lists(ACTIONS, max_size=8))
def test_the_path_and_the_causes_add_up_whatever_runs(tmp_path_factory, actions):
    def work(trace):
        trace.run(1)
        for action, length, stream, after in actions:
            if action == "run":
                trace.run(length, stream=stream, after=after)
            else:
                trace.idle(length) if action == "idle" else getattr(trace, action)()

    result = queued(work, count=2).analyze(tmp_path_factory.mktemp("run"))
    time = result.to_dict()["devices"][0]["time"]
    assert result.critical_path["path_ms"].sum() == approx(time["step_ms"], abs=0.002)
    assert sum(time["other_by_cause"].values()) == approx(time["by_part"]["other"], abs=0.004)
    assert (result.kernels["critical_ms"] <= result.kernels["device_ms"] + 1e-9).all()


@pytest.mark.slow
def test_a_real_offloaded_step_is_mostly_its_optimizer():
    result = tracekit.analyze(FIXTURES / "time-zero2-offload")
    path = result.critical_path
    assert path["path_ms"].sum() == approx(result.steps["step_ms"].mean())
    assert path.select("part", "runs_on").row(0) == ("cpu_optimizer", "host")


def test_perfetto_gets_the_path_as_a_track_without_gaps(tmp_path, cli):
    def work(trace):
        trace.run(30, 'aten::a"b', host=2)
        trace.wait()

    trace = queued(work)
    assert cli("export", trace.save(tmp_path), "--perfetto", "-o", tmp_path / "out.json").exit_code == 0
    events = json.loads((tmp_path / "out.json").read_text())["traceEvents"]
    track = [event for event in events if event.get("cat") == "critical_path"]
    assert events[-len(trace.events) :] == trace.events
    assert [(one["ts"], one["dur"], one["name"], one["args"]["runs_on"]) for one in track] == [
        (1000 + 32000 * step + start, length, 'aten::a"b', where)
        for step in range(3)
        for start, length, where in ((0, 2000, "host"), (2000, 30000, "stream 7"))
    ]
