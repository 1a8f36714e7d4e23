"""The search for settings, on real captures."""

import json
import shutil
from dataclasses import replace
from functools import cache

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure

import tracekit
from benchmarks.whatif import FIXTURES
from tests.advice import codes
from tests.whatif.jobs import JOB, analysed
from tracekit.allocator import replay
from tracekit.cli import main
from tracekit.units import GIB
from tracekit.whatif.blocks import BlockHistory
from tracekit.whatif.changed_job import changed_scenario
from tracekit.whatif.tuning import choices

# This job offloads its optimizer, and peaks at 8.6 GiB with 17 of RAM. Without offload it peaked at 15.2 GiB.
RECORDING = "opt-offload"


@cache
def tuned(name=RECORDING, **limits):
    return analysed(name).tune(**limits)


def candidates(name=RECORDING, **limits):
    return tuned(name, **limits).to_dict()["candidates"]


@given(st.none() | st.integers(1, 48), st.integers(1, 48))
def test_every_batch_that_is_tried_keeps_the_global_batch(size, steps):
    now = replace(JOB, micro_batch=size, gradient_accumulation_steps=steps)
    tried = [changed_scenario(now, changes) for changes in choices.batches(now)]
    assert now in tried
    assert all(one.batch_factor * one.gradient_accumulation_steps == pytest.approx(steps) for one in tried)
    assert [one.batch_factor for one in tried] == sorted({one.batch_factor for one in tried}, reverse=True)


def test_offload_is_dropped_where_the_job_fits_without_it():
    assert tuned(capacity="20GiB").best == {"offload_optimizer": "none"}
    assert str(tuned(capacity="20GiB")).startswith("Offload is not needed")


@pytest.mark.slow
def test_no_candidate_is_replayed_whose_range_is_beyond_the_room(monkeypatch):
    # Without offload the peak is within this room, and the top of its range is not.
    limits = {"capacity": "17GiB"}
    answer = analysed(RECORDING).whatif(offload_optimizer="none", **limits).to_dict()
    assert answer["peak_bytes"] < answer["available_bytes"] < answer["range_bytes"][1]
    peaks, run = [], replay.run

    def counted(blocks, flushes, options):
        peaks.append(BlockHistory(blocks, ()).peak_bytes())
        return run(blocks, flushes, options)

    monkeypatch.setattr(replay, "run", counted)
    listed = analysed(RECORDING).tune(**limits).to_dict()["candidates"]
    assert all(one["reserved_bytes"] >= one["peak_bytes"] for one in listed)
    assert answer["peak_bytes"] not in peaks
    assert peaks.count(next(one["peak_bytes"] for one in listed if not one["set"])) == 1


def test_a_job_that_needs_its_offload_is_left_as_it_is():
    assert tuned(capacity="12GiB").best == {}


@pytest.mark.parametrize("capacity", ["20GiB", "12GiB", "8GiB"])
def test_those_that_fit_come_first_and_fastest_first(capacity):
    answer = tuned(capacity=capacity).to_dict()
    order = [(not one["fits"], one["step_ms"]) for one in answer["candidates"]]
    assert order == sorted(order)
    assert all(one["range_bytes"][1] <= answer["available_bytes"] for one in answer["candidates"] if one["fits"])
    assert [one["set"] for one in answer["candidates"]].count({}) == 1


@pytest.mark.slow
def test_a_candidate_has_the_figures_that_whatif_gives_it():
    first = candidates(capacity="8GiB")[0]
    again = analysed(RECORDING).whatif(capacity="8GiB", **first["set"]).to_dict()
    assert first["set"]
    assert all(
        first[key] == again[key] for key in ("peak_bytes", "reserved_bytes", "host_peak_bytes", "step_ms", "fits")
    )


@pytest.mark.slow
def test_a_small_host_gives_up_pinning_and_then_ram():
    assert tuned(capacity="12GiB", host_ram="15GiB").best == {"pin_memory": False}
    on_disk = tuned(capacity="12GiB", host_ram="8GiB")
    assert on_disk.best["offload_optimizer"] == "nvme"
    assert "nvme_path" in str(on_disk)


@pytest.mark.slow
def test_when_nothing_fits_it_says_what_is_short_and_that_much_more_is_enough():
    nothing = tuned(capacity="12GiB", host_ram="3GiB")
    first = nothing.to_dict()["candidates"][0]
    assert nothing.best is None
    assert str(nothing).startswith("Nothing fits: at best")
    more = {"capacity": 12 * GIB + first["short_bytes"]["gpu"], "host_ram": 3 * GIB + first["short_bytes"]["host"] + 1}
    assert analysed(RECORDING).whatif(**more, **first["set"]).to_dict()["machine"]["fits"]
    assert tuned(**more).best is not None


def test_a_failed_job_is_ranked_with_no_time():
    # The job ran with this change, in the memory that it had failed in.
    assert tuned("oom-logits-capped").best == {"micro_batch": 1, "gradient_accumulation_steps": 4}
    assert {one["step_ms"] for one in candidates("oom-logits-capped")} == {None}
    assert "usually costs" in str(tuned("oom-logits-capped"))


def test_another_framework_is_a_last_resort():
    assert all("zero_stage" not in one["set"] for one in candidates("oom-logits-capped"))
    assert candidates("oom-backward-capped")[0]["set"]["offload_optimizer"] == "cpu"


def test_fsdp_gets_none_of_deepspeeds_settings():
    keys = {key for one in candidates("fsdp2-llama", gpu="T4") for key in one["set"]}
    assert keys <= {"micro_batch", "gradient_accumulation_steps", "checkpointing", "expandable_segments"}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("oom-leak", "batch after batch"),
        ("oom-neighbour", "another process"),
        ("plain-gpt2/rank0.snapshot.pickle.gz", "size is not in the input"),
    ],
)
def test_what_no_setting_can_help_is_refused(name, message):
    with pytest.raises(tracekit.TracekitError, match=message):
        tuned(name)


@pytest.mark.slow
def test_settings_that_deepspeed_would_reject_are_not_offered(tmp_path):
    shutil.copytree(FIXTURES / RECORDING, tmp_path / "run")
    sidecar = tmp_path / "run" / "rank0.tracekit.json"
    sidecar.write_text(sidecar.read_text().replace('"stage": 2', '"stage": 2, "zenflow": {"topk_ratio": 0.1}'))
    answer = tracekit.tune(tmp_path / "run", capacity="20GiB").to_dict()
    assert all("offload_optimizer" not in one["set"] for one in answer["candidates"])
    assert any("zenflow needs offload_optimizer" in note for note in answer["notes"])


def test_the_table_and_the_plot_hold_every_candidate():
    tuning = tuned(capacity="20GiB")
    assert tuning.candidates["peak_bytes"].to_list() == [one["peak_bytes"] for one in candidates(capacity="20GiB")]
    legend = [text.get_text() for text in tuning.plot(Figure().subplots()).get_legend().get_texts()]
    assert legend[0] == "1. offload off: fits"
    assert len(legend) == tuning.candidates.height + 1


def command(*arguments):
    return CliRunner().invoke(main, ["tune", str(FIXTURES / RECORDING), *map(str, arguments)])


@pytest.mark.slow
def test_the_command_writes_the_first_candidates_config_and_a_plot(tmp_path):
    done = command("--capacity=20GiB", "--json", "--write-config", tmp_path / "new.json", "--plot", tmp_path / "a.svg")
    (first, *others), (by_hand, *expected) = json.loads(done.stdout)["candidates"], candidates(capacity="20GiB")
    assert (first | {"fix": None}, others) == (by_hand | {"fix": None}, expected)
    assert codes(first["fix"])["config"] == [str(tmp_path / "new.json")]
    assert json.loads((tmp_path / "new.json").read_text())["zero_optimization"] == {
        "reduce_bucket_size": 5e7,
        "stage": 2,
    }
    assert (tmp_path / "a.svg").read_text().startswith("<?xml")


@pytest.mark.slow
@pytest.mark.parametrize(("ram", "message"), [("3GiB", "no candidate fits"), ("8GiB", "Add an nvme_path")])
def test_no_config_is_written_that_would_not_run(tmp_path, ram, message):
    done = command("--capacity=12GiB", "--host-ram", ram, "--write-config", tmp_path / "new.json")
    assert (done.exit_code, list(tmp_path.iterdir())) == (2, [])
    assert message in done.stderr


@pytest.mark.slow
def test_a_script_that_calls_zero_init_keeps_stage_3():
    answer = tracekit.tune(FIXTURES / "oom-zero3-13b").to_dict()
    assert answer["candidates"][0]["fits"]
    assert all("zero_stage" not in one["set"] for one in answer["candidates"])
    assert any("zero.Init" in note for note in answer["notes"])


@pytest.mark.slow
def test_a_raised_reuse_distance_is_lowered_before_anything_is_offloaded():
    # The job ran once the distance was back at its default.
    assert tuned("oom-gathered").best["stage3_max_reuse_distance"] == 10**9
    assert "offload_optimizer" not in tuned("oom-gathered").best


def test_a_culprit_is_named_since_its_fix_may_cost_less():
    assert "`tracekit analyze` gives the fix" in tuned("oom-logits-capped").to_dict()["notes"][0]
