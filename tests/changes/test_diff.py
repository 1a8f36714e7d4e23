import json
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tracekit
from tests.builders import BUILD, CALL, FIXTURES, GIB, MIB, STEP, Snapshot, Trace, findings, notes, stack
from tests.timed import Timed, codes, diffed, sides, timed

SNAPSHOT = "rank0.snapshot.pickle.gz"


@cache
def real(case):
    return tracekit.analyze(FIXTURES / case)


def trained(activations=(100,), lines=None, home="/job", scratch=0, kept=0, state=0, fails=False, **allocator):
    """Sizes are in MiB."""
    snapshot = Snapshot(**allocator)
    snapshot.alloc(10 * MIB, BUILD)
    if kept:
        snapshot.alloc(kept * MIB, stack(f"{home}/train.py:<module>:55"))
    for step in range(3):
        places = [stack(f"{home}/model.py:forward:{line}") + CALL for line in lines or range(7, 7 + len(activations))]
        saved = [snapshot.alloc(size * MIB, place) for size, place in zip(activations, places, strict=True)]
        if fails and step == 2:
            snapshot.oom(GIB)
            break
        gradient = snapshot.alloc(10 * MIB, [])
        for block in saved:
            snapshot.free(block, [])
        if state and not step:
            snapshot.alloc(state * MIB, stack("~/torch/optim/adam.py:_init_group") + STEP)
        snapshot.free(snapshot.alloc(scratch * MIB + 100, STEP), STEP)
        snapshot.free(gradient, stack("~/torch/optim/optimizer.py:zero_grad", "/job/train.py:<module>:50"))
    return snapshot


def figures(diff):
    """Every difference that a diff gives, by name."""
    report = diff.to_dict()
    memory, time = report["memory"] or {}, report["time"] or {}
    found = {key: side[key] for side in (memory, time) for key in side if "delta" in key}
    found |= memory.get("by_category", {}) | time.get("by_part", {})
    found |= {("operator", row[0], row[1]): row[-1] for row in diff.operators.iter_rows()}
    found |= {
        ("sites", category): size
        for category, size in diff.sites["category", "delta_bytes"].group_by("category").sum().rows()
    }
    return {key: value for key, value in found.items() if value}


def check_laws(a, b):
    same = tracekit.diff(a, a)
    assert (figures(same), codes(same), same.to_dict()["settings"], same.regression) == ({}, [], [], False)
    there, back = tracekit.diff(a, b), tracekit.diff(b, a)
    assert figures(there) == {key: -value for key, value in figures(back).items()}
    report = there.to_dict()
    assert [(s["key"], s["after"]) for s in report["settings"]] == [
        (s["key"], s["before"]) for s in back.to_dict()["settings"]
    ]
    if memory := report["memory"]:
        assert sum(memory["by_category"].values()) == memory["peak_delta_bytes"]
        assert memory["noise_bytes"] == back.to_dict()["memory"]["noise_bytes"]
    if time := report["time"]:
        assert sum(time["by_part"].values()) == pytest.approx(time["step_delta_ms"], abs=1e-4)
        assert time["noise_ms"] == back.to_dict()["time"]["noise_ms"]


SIZES = st.integers(0, 300)
SNAPSHOTS = st.builds(trained, st.lists(st.integers(1, 300), min_size=1, max_size=3), scratch=SIZES, kept=SIZES)


@st.composite
def traces(draw):
    trace, kinds = Timed(), st.sampled_from([Timed.idle, Timed.load, Timed.copy, Timed.collective, Timed.kernel])
    for work, length in draw(st.lists(st.tuples(kinds, st.integers(1, 200)), min_size=1, max_size=4)):
        trace.step(lambda one, work=work, length=length: work(one, length))
    return trace


@pytest.mark.slow
@settings(max_examples=14)
@given(st.tuples(SNAPSHOTS, SNAPSHOTS) | st.tuples(traces(), traces()))
def test_a_run_equals_itself_and_the_way_back_negates_the_way_there(tmp_path_factory, pair):
    check_laws(*map(tracekit.analyze, sides(tmp_path_factory.mktemp("pair"), *pair)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "pair", [("time-zero2", "time-zero2-offload"), ("t5-plain", "t5-zero2-offload"), ("mlp-plain", "mlp-offload-all")]
)
def test_the_same_laws_hold_for_real_runs(pair):
    check_laws(*map(real, pair))


def test_offload_trades_memory_for_time():
    diff = tracekit.diff(real("time-zero2"), real("time-zero2-offload"))
    assert diff.to_dict()["summary"] == "offload saved 7.21 GiB and cost 662 ms a step"
    assert codes(diff) == ["cpu-optimizer"]
    assert diff.operators["operator"][0] == "Optimizer.step#DeepSpeedCPUAdam.step"
    assert "cpu-optimizer" in codes(real("time-zero2-offload"))
    assert codes(real("time-zero2")) == ["peak-memory"]
    assert codes(tracekit.diff(real("time-zero2-offload"), real("time-zero2"))) == ["model-state-growth"]


def test_why_offloading_everything_triples_a_small_models_memory():
    diff = tracekit.diff(real("mlp-plain"), real("mlp-offload-all"))
    first = diff.to_dict()["findings"][0]
    assert first["code"] == "oversized-comm-buffers"
    assert "for a model of 128 MiB" in first["title"]
    assert "reduce_bucket_size = 5e8 elements (default) x 4 bytes = 1.86 GiB" in first["evidence"]


@pytest.mark.slow
def test_why_zero2_offload_saves_t5_nothing_while_zero3_offload_does():
    zero2, zero3 = (tracekit.diff(real("t5-plain"), real(f"t5-zero{stage}-offload")) for stage in (2, 3))
    assert zero2.to_dict()["summary"].startswith("offload saved no memory: it freed")
    assert "2e8 elements x 2 bytes, twice with overlap_comm" in findings(zero2)["oversized-comm-buffers"]["evidence"]
    assert not zero2.regression
    assert (zero3.to_dict()["summary"], codes(zero3)) == ("offload saved 738 MiB", [])


def test_moved_lines_and_another_install_path_are_no_change(tmp_path):
    diff = diffed(tmp_path, trained((100, 30)), trained((100, 30), lines=(8, 40), home="/srv/other"))
    assert (figures(diff), codes(diff)) == ({}, [])


def test_a_site_that_grew_is_found_though_its_line_moved(tmp_path):
    diff = diffed(tmp_path, trained((100, 30)), trained((100, 90), lines=(20, 21), home="/srv/other"))
    ((site, category, _, _, delta),) = diff.sites.rows()
    assert (site.split()[0], category, delta) == ("model.py:21", "activation", 60 * MIB)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "code", "shown"),
    [
        ({"activations": (300,)}, "activation-growth", "model.py:7"),
        ({"state": 200}, "model-state-growth", "optimizer_state +200 MiB"),
        ({"kept": 200}, "other-growth", "train.py:55"),
        ({"scratch": 300}, "other-growth", "temporary"),
    ],
)
def test_each_kind_of_growth_is_named_alone_and_shrinking_is_no_finding(tmp_path, change, code, shown):
    a, b = map(tracekit.analyze, sides(tmp_path, trained(), trained(**change)))
    worse, better = tracekit.diff(a, b), tracekit.diff(b, a)
    assert (codes(worse), worse.regression) == ([code], True)
    assert shown in findings(worse)[code]["evidence"]
    assert (codes(better), better.regression) == ([], False)


def test_changed_allocator_settings_are_listed(tmp_path):
    settings = diffed(tmp_path, trained(), trained(expandable_segments=True)).to_dict()["settings"]
    assert settings == [{"key": "expandable_segments", "before": False, "after": True, "source": "allocator"}]


def test_a_new_failure_is_a_regression_and_passing_the_peak_of_a_failure_is_none(tmp_path):
    fine, failed = map(tracekit.analyze, sides(tmp_path, trained((300,)), trained(fails=True)))
    assert codes(tracekit.diff(fine, failed))[0] == "out-of-memory"
    assert tracekit.diff(fine, failed).regression
    assert not tracekit.diff(failed, fine).regression
    assert tracekit.diff(failed, failed).to_dict()["summary"] == "both runs end in an out-of-memory error"


def test_another_model_gets_a_note_and_no_cause():
    diff = tracekit.diff(real("mlp-plain"), real("t5-zero2-offload"))
    assert codes(diff) == ["not-proven"]
    assert "different models" in notes(diff)
    assert "offload" not in diff.to_dict()["summary"]


@pytest.mark.slow
def test_a_trace_and_a_snapshot_of_one_run_do_not_differ():
    diff = tracekit.diff(FIXTURES / "zero2-ds012" / SNAPSHOT, FIXTURES / "zero2-ds012/rank0.trace.json.gz")
    assert (codes(diff), diff.regression, diff.to_dict()["settings"]) == ([], False, [])


def test_runs_with_no_evidence_in_common_are_refused(tmp_path, cli):
    done = cli("diff", *sides(tmp_path, trained(), timed()))
    assert done.exit_code == 2
    assert "no evidence in common: A gives GPU memory, and B gives step time" in done.stderr


def test_a_dump_without_a_history_is_not_taken_for_a_peak(tmp_path):
    dump = trained()
    dump.entries.clear()
    with pytest.raises(tracekit.TracekitError, match="at one instant"):
        diffed(tmp_path, dump, trained())
    assert str(diffed(tmp_path, dump, dump)).startswith("Memory at the dump")


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """The peak rises by 60 of 10,020 MiB, which is under the floor for noise, and the step by 20 of 100 ms."""
    return {
        "memory": sides(tmp_path_factory.mktemp("memory"), trained((10_000,)), trained((10_060,))),
        "time": sides(tmp_path_factory.mktemp("time"), timed(), timed(lambda trace: trace.load(20))),
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pair", "gate", "status"),
    [
        ("memory", "peak=50MiB", 1),
        ("memory", "peak=70MiB", 0),
        ("memory", "peak=0.5%", 1),
        ("memory", "peak=1%", 0),
        ("memory", "reserved=50MiB", 1),
        ("memory", "regression", 0),
        ("memory", "step-time=5%", 2),
        ("time", "step-time=10%", 1),
        ("time", "step-time=25%", 0),
        ("time", "step-time=15ms", 1),
        ("time", "step-time=1s", 0),
        ("time", "regression", 1),
        ("time", "peak=5%", 2),
    ],
)
def test_gates_set_the_exit_status(cli, pairs, pair, gate, status):
    done = cli("diff", *pairs[pair], "--json", "--fail-on", gate)
    assert done.exit_code == status
    assert (gate in done.stderr) == bool(status)
    assert done.stdout == "" if status == 2 else json.loads(done.stdout)["schema"] == 1


def test_neither_an_improvement_nor_a_regression_without_a_gate_fails(cli, pairs):
    a, b = pairs["time"]
    assert cli("diff", b, a, "--fail-on", "step-time=0%", "--fail-on", "regression").exit_code == 0
    assert cli("diff", a, b).exit_code == 0


@pytest.mark.parametrize("gate", ["peak", "peak=5", "peak=5ms", "step-time=5MiB", "speed=5%", "peak=-5%"])
def test_a_malformed_gate_is_refused_with_the_forms_there_are(cli, gate):
    done = cli("diff", "a", "b", "--fail-on", gate)
    assert done.exit_code == 2
    assert "step-time=10%" in done.stderr


def test_markdown_has_whole_tables_and_keeps_a_captures_text_inert(cli, tmp_path):
    slow = timed(lambda trace: trace.kernel(80, "aten::x|<img src=y> [a](http://b) @team"))
    text = cli("diff", *sides(tmp_path, timed(), slow), "--markdown").stdout
    assert text.startswith("### Step time rose from 100.0 to 180.0 ms: kernels take longer")
    assert "| GPU compute | 100.0 | 180.0 | +80.0 |" in text
    assert r"x\|\<img src=y\> \[a\]" in text
    assert "@team" not in text
    assert "http://" not in text


def keys(value):
    """All but those of the maps from a category or a part to its figure."""
    if isinstance(value, list):
        return {key for item in value for key in keys(item)}
    if not isinstance(value, dict):
        return set()
    maps = ("by_category", "by_part", "_gpu", "_host", "set")
    return {*value, *keys([item for key, item in value.items() if not key.endswith(maps)])}


@pytest.mark.slow
def test_the_manual_has_every_json_key(tmp_path):
    manual = (FIXTURES.parent / "docs/json.md").read_text()
    warming = Timed().step(compute=900).steps().analyze(tmp_path)
    diff = tracekit.diff(real("time-zero2"), real("time-zero2-offload"))
    results = [real("time-zero2-offload"), real("oom-buckets"), warming, diff]
    assert {key for key in keys([result.to_dict() for result in results]) if f"`{key}`" not in manual} == set()


def test_turning_prefetch_off_on_a_real_gpu_is_one_cause_with_its_setting():
    on, off = real("time-prefetch"), real("time-no-prefetch")
    (finding,) = tracekit.diff(on, off).to_dict()["findings"]
    assert finding["code"] == "exposed-parameter-fetch"
    assert finding["fixes"][0]["edits"][0]["code"] == '"stage3_prefetch_bucket_size": 2e8'
    assert not tracekit.diff(off, on).regression


@pytest.mark.slow
def test_two_failures_get_no_cause_for_their_difference():
    found = tracekit.diff(real("oom-logits-capped"), real("oom-activations-capped")).to_dict()
    assert {finding["code"] for finding in found["findings"]} <= {"not-proven"}


def test_a_run_without_memory_does_not_show_that_a_failure_is_gone(tmp_path):
    trace = Trace()
    trace.call("aten::mm")
    with pytest.raises(tracekit.TracekitError, match="no evidence in common"):
        tracekit.diff(real("oom-buckets"), trace.analyze(tmp_path))


@pytest.mark.slow
def test_a_rank_that_one_run_lacks_is_left_out_of_both_and_no_gate_passes(tmp_path, cli):
    for side in "ab":
        (tmp_path / side).mkdir()
        for rank, kept in enumerate((500, 0)):
            trained(kept=kept).save(tmp_path / side, f"rank{rank}.pickle")
    broken = tmp_path / "b/rank0.pickle"
    broken.write_bytes(broken.read_bytes()[:-20])
    (tmp_path / "a/rank2.log").touch()
    found = tracekit.diff(*(tracekit.analyze(tmp_path / side, jobs=1) for side in "ab")).to_dict()
    assert (found["memory"]["peak_delta_bytes"], found["findings"]) == (0, [])
    assert found["notes"][0].startswith("Rank 0 is left out of both runs")
    result = cli("diff", tmp_path / "a", tmp_path / "b", "--jobs", "1", "--fail-on", "peak=1%")
    assert result.exit_code == 2
    assert "rank0.pickle: a gate needs every rank" in result.stderr


def test_markdown_names_the_gate_that_tripped_and_the_two_sides(cli):
    a, b = (FIXTURES / case / SNAPSHOT for case in ("zero2-expandable", "zero2-varlen"))
    result = cli("diff", a, b, "--markdown", "--fail-on", "reserved=5%")
    assert result.exit_code == 1
    assert result.stdout.startswith("### Failed the gate\n- reserved=5%: reserved rose by 1.21 GiB")
    assert "cost 1.21 GiB of reserved memory" in result.stdout
    assert result.stdout.index("zero2-expandable") < result.stdout.index("zero2-varlen")


def test_fewer_ranks_are_named_although_gradients_fell():
    found = tracekit.diff(*(FIXTURES / case / SNAPSHOT for case in ("zero2-accumulate", "zero2-wrapped-history")))
    assert codes(found) == ["model-state-growth"]
    assert {"key": "world_size", "before": 8, "after": 4, "source": "capture"} in found.to_dict()["settings"]


def test_a_longer_step_of_more_samples_is_set_against_its_samples(tmp_path):
    for side, passes in (("a", 1), ("b", 4)):
        (tmp_path / side).mkdir()
        settings = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": passes, "zero_optimization": {}}
        (tmp_path / side / "ds.json").write_text(json.dumps(settings))
        (tmp_path / side / "job.log").write_text(f"time (ms) | fwd: {100 * passes}.00 | step: 200.00\n" * 5)
    found = tracekit.diff(tmp_path / "a", tmp_path / "b")
    assert codes(found) == ["more-compute"]
    assert found.to_dict()["summary"].endswith("cost 300 ms a step, for 4x the samples: 2.00x the throughput")


@pytest.mark.parametrize(("freeing", "found"), [((3, 5, 12), ["allocator-churn"]), ((0, 5, 15), ["not-proven"])])
def test_a_part_that_only_b_has_in_every_step_counts_although_it_varies(tmp_path, freeing, found):
    slow = Timed()
    for length in freeing:
        slow.step(lambda trace, length=length: length and trace.host("cudaFree", length, "cuda_runtime"))
    assert codes(diffed(tmp_path, timed(), slow)) == found


@pytest.mark.parametrize("stated", ["train_batch_size", "gradient_accumulation_steps"])
def test_smaller_micro_batches_of_the_same_global_batch_are_no_more_work(tmp_path, stated):
    def another_pass(trace):
        trace.kernel(30, "aten::linear")
        trace.host("torch::autograd::AccumulateGrad", 0.01)
        trace.idle(0.01)

    paths = sides(tmp_path, timed(), timed(another_pass))
    for path, batch in zip(paths, (8, 4), strict=True):
        given = {"train_batch_size": 8, "gradient_accumulation_steps": 8 // batch}
        (path / "ds.json").write_text(json.dumps({"train_micro_batch_size_per_gpu": batch, stated: given[stated]}))
    found = tracekit.diff(*paths)
    assert found.to_dict()["summary"].endswith("cost 30 ms a step")
    assert found.to_dict()["findings"][0]["title"].startswith("Kernels take longer")
