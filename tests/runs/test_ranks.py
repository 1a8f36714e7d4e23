import json
import shutil
import subprocess
import sys

import polars as pl
import pytest

import tracekit
from tests.builders import BUILD, FIXTURES, MAIN, MIB, Snapshot, Trace, config, findings, first_device, notes, oom_log
from tests.timed import Timed, codes

SNAPSHOT, TRACE, CONFIG = "rank0.snapshot.pickle.gz", "rank0.trace.json.gz", "ds_config.json"


def analyze(*paths):
    return tracekit.analyze(*paths, jobs=1)


def rank(device=0, activation=100 * MIB):
    snapshot = Snapshot(device)
    snapshot.alloc(10 * MIB, BUILD)
    snapshot.train_step(activation)
    return snapshot


def ranks_of(analysis):
    return sorted(device["rank"] for device in analysis.to_dict()["devices"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("rank5.pickle", 5),
        ("job_RANK-12.pickle", 12),
        ("local_rank1_global_rank9.pickle", 9),
        ("rank6/memory.pickle", 6),
        ("lora_rank16.pickle", 3),
        ("memory.pickle", 3),
    ],
)
def test_a_snapshots_rank_is_from_its_name_or_else_its_device(tmp_path, name, expected):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    rank(device=3).save(tmp_path, name)
    assert ranks_of(analyze(tmp_path)) == [expected]


def test_a_traces_own_rank_goes_before_its_name(tmp_path):
    assert ranks_of(analyze(Timed(rank=7, world=8).steps().save(tmp_path, "rank2.json"))) == [7]


def test_nameless_files_are_ranks_by_their_gpus_and_a_clash_is_noted(tmp_path):
    for name, device in (("a", 0), ("b", 1), ("c", 1)):
        rank(device).save(tmp_path, name)
    analysis = analyze(tmp_path)
    assert ranks_of(analysis) == [0, 1]
    assert "put rankN in their names" in notes(analysis)


@pytest.mark.slow
def test_one_unreadable_rank_costs_the_others_nothing(tmp_path):
    paths = [rank().save(tmp_path, f"rank{number}.pickle") for number in range(3)]
    whole = analyze(tmp_path).to_dict()["devices"]
    paths[1].write_bytes(paths[1].read_bytes()[:200])
    for analysis in (analyze(tmp_path), analyze(*paths)):
        assert analysis.to_dict()["devices"] == [whole[0], whole[2]]
        assert f"Left out {paths[1]}" in notes(analysis)
    with pytest.raises(tracekit.TracekitError, match="rank1"):
        analyze(paths[1])


@pytest.mark.slow
def test_a_script_without_a_main_guard_runs_once_and_prints_only_its_own(tmp_path):
    for number in range(3):
        rank().save(tmp_path, f"rank{number}.pickle")
    script = tmp_path / ".script.py"
    script.write_text(
        f"import json, sys\nsys.path.insert(0, {str(FIXTURES.parent)!r})\nimport tracekit\n"
        f"print(json.dumps(tracekit.analyze({str(tmp_path)!r}, jobs=2).to_dict()))\n"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120, check=True)
    assert done.stderr == ""
    assert json.loads(done.stdout) == analyze(tmp_path).to_dict()


@pytest.mark.slow
def test_the_heavy_rank_is_named_with_what_it_alone_holds():
    analysis = analyze(FIXTURES / "zero2-ranks")
    finding = findings(analysis)["rank-imbalance"]
    assert finding["rank"] == 0
    assert "only it holds 232 MiB of your own tensors from train.py:96" in finding["evidence"]
    assert "Memory by rank" in str(analysis)
    assert not {"foreign-device-use", "sharding-not-in-effect"} & set(codes(analysis))


@pytest.mark.slow
@pytest.mark.parametrize(("heaviest", "blamed"), [(1050, None), (1500, 2)])
def test_only_a_rank_well_above_the_others_is_an_imbalance(tmp_path, heaviest, blamed):
    for number, size in enumerate((1000, 1010, heaviest)):
        rank(activation=size * MIB).save(tmp_path, f"rank{number}.pickle")
    assert findings(analyze(tmp_path)).get("rank-imbalance", {}).get("rank") == blamed


@pytest.mark.slow
@pytest.mark.parametrize(("late", "blamed"), [(40, 1), (2, None)])
def test_the_straggler_is_the_rank_that_waits_least(tmp_path, late, blamed):
    for number in range(3):
        delay = late if number == 1 else 0

        def work(trace, delay=delay):
            trace.load(1 + delay)
            trace.collective(5 + late - delay)

        Timed(rank=number, world=3).steps(work).save(tmp_path, f"{number}.json")
    finding = findings(analyze(tmp_path)).get("straggler", {})
    assert finding.get("rank") == blamed
    assert "exposed-communication" not in findings(analyze(tmp_path))
    assert not blamed or "40 ms a step more on data loading" in finding["evidence"]


def on_two_gpus(own, other):
    other._next = 1 << 44
    document = own.document()
    document["device_traces"][0] = other.entries
    document["segments"] += other.document()["segments"]
    own.document = lambda: document
    return own


@pytest.mark.slow
@pytest.mark.parametrize("size", [20 * MIB, 500 * MIB])
def test_ranks_that_leave_memory_on_gpu_0(tmp_path, size):
    rank().save(tmp_path, "rank0.pickle")
    for number in (1, 2):
        stray = Snapshot(0)
        stray.alloc(size, MAIN)
        on_two_gpus(rank(number), stray).save(tmp_path, f"rank{number}.pickle")
    found = findings(analyze(tmp_path))
    assert found["foreign-device-use"]["title"] == f"2 ranks of other GPUs hold {2 * size // MIB} MiB on cuda:0"
    assert "rank-imbalance" not in found


def test_a_model_spread_over_two_gpus_is_nobodys_guest(tmp_path):
    assert "foreign-device-use" not in findings(on_two_gpus(rank(1), rank(0, 20 * MIB)).analyze(tmp_path))


@pytest.mark.parametrize(
    ("rows", "raised"),
    [
        ([(0, 10, 9000), (0, 11, 520), (1, 11, 9000)], True),
        ([(0, 10, 9000), (1, 11, 9000)], False),
        ([(0, 10, 520), (1, 10, 9000)], False),
    ],
)
def test_foreign_use_in_nvidia_smi(tmp_path, rows, raised):
    lines = [f"|    {gpu}   N/A  N/A    {pid}      C   python      {size}MiB |" for gpu, pid, size in rows]
    (tmp_path / "smi.txt").write_text("\n".join(["| Processes:      |", *lines, ""]))
    assert ("foreign-device-use" in findings(analyze(tmp_path))) == raised


@pytest.mark.parametrize(("others", "raised"), [(["520.00 MiB"] * 3, True), (["40.00 GiB"], False)])
def test_foreign_use_in_an_oom_message(tmp_path, others, raised):
    middle = "".join(f"Process {pid} has {size} memory in use. " for pid, size in enumerate(others, 50))
    middle += "Including non-PyTorch memory, this process has 38.00 GiB memory in use. "
    assert (
        "foreign-device-use" in findings(analyze(oom_log(tmp_path, allocated="37.00 GiB", middle=middle)))
    ) == raised


@pytest.mark.slow
@pytest.mark.parametrize("case", ["zero1-llama", "zero2-ds012", "zero3-checkpointing", "zero3-offload"])
def test_expected_model_state_is_what_was_measured(case):
    analysis = analyze(FIXTURES / case / SNAPSHOT, FIXTURES / case / CONFIG)
    state = first_device(analysis)["model_state"]
    assert state["measured_gpu"] == pytest.approx(state["expected_gpu"], rel=0.1, abs=MIB)
    assert any(state["expected_host"].values()) == (case == "zero3-offload")
    assert "sharding-not-in-effect" not in findings(analysis)
    assert case == "zero1-llama" or "leaves out activation" in str(analysis)


@pytest.mark.slow
@pytest.mark.parametrize(("more", "raised"), [({}, True), ({"tensor_parallel": {"autotp_size": 2}}, False)])
def test_ranks_that_each_hold_the_whole_state(tmp_path, more, raised):
    for number in range(2):
        shutil.copy(FIXTURES / "trainer-zero2" / SNAPSHOT, tmp_path / f"rank{number}.pickle.gz")
    (tmp_path / CONFIG).write_text(json.dumps({"zero_optimization": {"stage": 2}, "bf16": {"enabled": True}, **more}))
    assert ("sharding-not-in-effect" in findings(analyze(tmp_path))) == raised


def test_zero3_ranks_that_each_build_the_whole_model(tmp_path):
    for number in range(2):
        snapshot = Snapshot()
        snapshot.alloc(900 * MIB, BUILD)
        snapshot.oom(900 * MIB, BUILD)
        snapshot.save(tmp_path, f"rank{number}.pickle")
    config(tmp_path, stage=3)
    assert "zero.Init" in findings(analyze(tmp_path))["sharding-not-in-effect"]["fix"]


@pytest.mark.slow
@pytest.mark.parametrize("case", ["zero2-ds012", "lightning-gpt2"])
def test_a_traces_older_memory_is_what_the_snapshot_saw_made(case):
    seen, inferred = (first_device(analyze(FIXTURES / case / name))["peak"] for name in (SNAPSHOT, TRACE))
    for category in ("parameter", "master_weight", "optimizer_state"):
        size = seen["by_category"].get(category, 0)
        assert inferred["inferred_by_category"].get(category, 0) == pytest.approx(size, rel=0.06)
    assert sum(inferred["by_category"].values()) == inferred["bytes"]


def test_older_memory_that_nothing_explains_stays_visible(tmp_path):
    trace = Trace(older=700 * MIB)
    trace.alloc(MIB, "aten::linear")
    assert first_device(trace.analyze(tmp_path))["peak"]["by_category"]["before_capture"] == 700 * MIB


@pytest.mark.slow
def test_a_trace_and_a_snapshot_give_one_table():
    folder = FIXTURES / "zero2-ds012"
    joined, snapshot, trace = (analyze(path).allocations for path in (folder, folder / SNAPSHOT, folder / TRACE))
    assert joined.select("address", "size", "site").equals(snapshot.select("address", "size", "site"))
    context = ("address", "operator", "shapes", "profiler_step")
    from_trace = joined.filter(pl.col("profiler_step").is_not_null())
    assert from_trace.select(context).equals(
        trace.filter("recorded", pl.col("profiler_step").is_not_null(), device="cuda:0").select(context)
    )
    assert from_trace.drop_nulls(["site", "shapes"]).height > 100


def test_a_trace_and_a_snapshot_of_two_runs_are_not_joined():
    analysis = analyze(FIXTURES / "mlp-plain" / SNAPSHOT, FIXTURES / "lightning-gpt2" / TRACE)
    assert "share no allocations" in notes(analysis)
    assert analysis.allocations["operator"].is_null().all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "words"), [("zero3-ds015", "the stacks show ZeRO-3"), ("plain-gpt2", "the stacks show no DeepSpeed")]
)
def test_the_config_of_another_run_is_set_aside(case, words):
    analysis = analyze(FIXTURES / case / SNAPSHOT, FIXTURES / "zero2-ds015/ds_config.json")
    assert words in notes(analysis)
    assert first_device(analysis) == first_device(analyze(FIXTURES / case / SNAPSHOT))


def test_of_two_captures_of_one_rank_the_fuller_is_used(tmp_path):
    for node, size in (("node0", 900), ("node1", 100)):
        (tmp_path / node).mkdir()
        rank(activation=size * MIB).save(tmp_path / node, "rank0.pickle")
    found = tracekit.analyze(tmp_path / "node1", tmp_path / "node0").to_dict()
    assert found["devices"][0]["peak"]["by_category"]["activation"] == 900 * MIB
    assert any("node1/rank0.pickle" in note for note in found["notes"])
