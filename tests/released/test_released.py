"""Programs and files from an earlier release keep working."""

import json

import polars as pl
import pytest

import tracekit
from tests.builders import FIXTURES
from tests.released import interface

RELEASED = FIXTURES / "released"


@pytest.mark.slow
def test_nothing_of_the_released_interface_is_gone():
    released = set((RELEASED / "interface.txt").read_text().splitlines())
    assert sorted(released - interface.facts()) == []


def test_released_findings_categories_and_rules_keep_their_names(cli):
    names = (RELEASED / "explained-names.txt").read_text().split()
    assert [name for name in names if not cli("explain", name).output.startswith(name)] == []


def test_a_recording_with_sidecar_1_opens_whole():
    folder = FIXTURES / "recorded-zero3-oom"
    stored = json.loads((folder / "rank0.tracekit.json").read_text())
    analysis = tracekit.analyze(folder)
    device = analysis.to_dict()["devices"][0]
    assert stored["version"] == 1
    assert device["oom"]["request_bytes"] == stored["failed_request_bytes"]
    assert device["model_state"]["parameters"] == stored["trained_parameters"]
    assert device["model_state"]["world_size"] == stored["world_size"]
    assert set(analysis.allocations["owner"].drop_nulls()) == {owner["name"] for owner in stored["owners"]}


def test_step_file_1_opens_whole():
    head, *rows = map(json.loads, (FIXTURES / "steps-alone/rank0.steps.jsonl").read_text().splitlines())
    stored = pl.DataFrame(rows, head["columns"], orient="row", infer_schema_length=None)
    (series,) = tracekit.analyze(FIXTURES / "steps-alone")._run.devices[0].series
    columns = ["step", "steps", "seconds", "median_ms", "samples", "tokens", "allocated_bytes", "reserved_bytes"]
    assert head["version"] == 1
    assert series.rows.select(columns).rows() == stored.select(columns).rows()


def test_graph_profile_1_opens_whole():
    stored = json.loads((RELEASED / "graph-profile-1.json").read_text())
    nodes = [(node["name"], node["change_bytes"], node["output_bytes"], node["wall_ms"]) for node in stored["nodes"]]
    operators = tracekit.analyze(RELEASED / "graph-profile-1.json").operators
    assert stored["version"] == 1
    assert operators.select("operator", "kept_bytes", "output_bytes", "wall_ms").rows() == nodes


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".parquet", ".csv"])
def test_a_stored_table_stacks_with_a_new_export(tmp_path, cli, suffix):
    read = pl.read_csv if suffix == ".csv" else pl.read_parquet
    cli("export", FIXTURES / "time-zero2", "--table", "steps", "-o", tmp_path / f"steps{suffix}")
    stored, new = read(RELEASED / f"steps{suffix}"), read(tmp_path / f"steps{suffix}")
    assert new.select(stored.columns).schema == stored.schema
    assert new.select("rank", "device", "step").equals(stored.select("rank", "device", "step"))


def test_a_stored_analysis_with_baseline_1_gives_its_figures_settings_and_causes(cli):
    path = RELEASED / "analysis-baseline-1.json"
    stored = json.loads(path.read_text())
    result = cli("diff", path, FIXTURES / "time-zero2-offload", "--json", "--fail-on=peak=5%", "--fail-on=step-time=5%")
    diff, device = json.loads(result.stdout), stored["devices"][0]
    assert stored["baseline"]["version"] == 1
    assert diff["memory"]["before_bytes"] == device["peak"]["bytes"]
    assert diff["time"]["before_ms"] == device["time"]["step_ms"]
    assert "zero_optimization.offload_optimizer.device" in [setting["key"] for setting in diff["settings"]]
    assert diff["findings"][0]["code"] == "cpu-optimizer"
    assert [gate["result"] for gate in diff["gates"]] == ["passed", "failed"]


def test_no_key_of_a_released_baseline_is_gone():
    released = set((RELEASED / "baseline-keys.txt").read_text().splitlines())
    assert sorted(released - interface.baseline_keys()) == []


def test_a_stored_analysis_without_a_baseline_gives_its_totals_and_no_cause():
    path = RELEASED / "analysis-without-baseline.json"
    device = json.loads(path.read_text())["devices"][0]
    diff = tracekit.diff(path, FIXTURES / "time-zero2-offload").to_dict()
    assert diff["memory"]["before_bytes"] == device["peak"]["bytes"]
    assert diff["memory"]["by_category"]["optimizer_state"] == -device["peak"]["by_category"]["optimizer_state"]
    assert diff["time"]["before_ms"] == pytest.approx(device["time"]["step_ms"])
    assert diff["regression"]
    assert (diff["settings"], diff["time"]["by_operator"], diff["memory"]["by_site"]) == ([], [], [])
    assert [finding["code"] for finding in diff["findings"]] == ["not-proven"]
    assert any("stored only its totals" in note for note in diff["notes"])


@pytest.mark.parametrize("gate", ["peak=5%", "step-time=10%", "regression", "out-of-memory", "cpu-optimizer"])
def test_no_gate_passes_on_a_stored_analysis_without_a_baseline(cli, gate):
    result = cli("diff", RELEASED / "analysis-without-baseline.json", FIXTURES / "time-zero2", "--fail-on", gate)
    assert result.exit_code == 2
    assert "analysis-without-baseline.json" in result.stderr
    assert "Store it again" in result.stderr
