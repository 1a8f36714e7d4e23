"""The table of settings as a whole. What each setting does to a prediction is tested in tests/whatif/."""

from dataclasses import fields

import pytest

from tools.write_docs import ROOT, settings_table
from tracekit.frameworks import registry
from tracekit.scenario import Scenario
from tracekit.settings import NVME, SETTINGS, Times, parse_changes, written


@pytest.mark.parametrize("key", SETTINGS)
def test_a_scenario_has_each_setting_at_its_default(key):
    assert key in {field.name for field in fields(Scenario)}
    assert SETTINGS[key].default in (None, Scenario().value(key))


def test_spellings_and_refusals_name_only_what_exists():
    spelled_for = {name for setting in SETTINGS.values() for name in setting.spellings}
    assert spelled_for <= {framework.name for framework in registry.FRAMEWORKS}
    assert {key for framework in registry.FRAMEWORKS for key in framework.unmodelled_keys} <= SETTINGS.keys()


@pytest.mark.parametrize(
    ("key", "text", "value", "label"),
    [
        ("micro_batch", "0.5x", Times(0.5), "micro_batch 0.5x"),
        ("zero_stage", "3", 3, "ZeRO-3"),
        ("reduce_bucket_size", "5e7", 50_000_000, "bucket 5e7"),
        ("checkpointing", "false", False, "checkpointing off"),
        ("offload_optimizer", "cpu", True, "optimizer offloaded"),
        ("offload_param", "none", False, "weights on the GPU"),
        ("offload_param", "nvme", NVME, "weights on NVMe"),
        ("max_split_size_mb", "none", None, "max_split_size_mb none"),
    ],
)
def test_a_value_is_read_back_as_it_is_shown(key, text, value, label):
    assert parse_changes({key: text}) == parse_changes(written({key: value})) == {key: value}
    assert (SETTINGS[key].text(value), SETTINGS[key].label(value)) == (text, label)


def test_the_manuals_table_is_up_to_date():
    assert settings_table() in (ROOT / "docs/whatif.md").read_text(encoding="utf-8"), "run `make docs`"
