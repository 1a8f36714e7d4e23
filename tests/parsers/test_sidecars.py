"""The facts about a job that its sidecar gives."""

import json

import pytest

import tracekit
from tests.advice import fix_lines
from tests.builders import FIXTURES
from tests.files import parse
from tracekit.fix_catalogue import for_room

CUDA, HIP, UNIFIED = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF"
SPLIT = "max_split_size_mb:64"


def facts_of(folder, **keys):
    sidecar = {"format": "tracekit-sidecar", "version": 1, "rank": 0, "device": "cuda:0"}
    return parse(folder, json.dumps(sidecar | keys)).facts


def test_the_optional_keys_are_facts_and_are_unknown_without_them(tmp_path):
    facts = facts_of(tmp_path, launcher="torchrun", platform="win32", gpu={"outside_torch_bytes": 7})
    assert (facts.launcher, facts.platform, facts.outside_torch) == ("torchrun", "win32", 7)
    bare = facts_of(tmp_path)
    assert {bare.launcher, bare.platform, bare.outside_torch, bare.allocator_variable, bare.allocator_value} == {None}


@pytest.mark.parametrize(
    ("torch", "environment", "advised"),
    [
        ("2.11.0+cu130", {}, f"{CUDA}="),
        ("2.11.0+cu130", {UNIFIED: SPLIT}, f"{UNIFIED}={SPLIT},"),
        ("2.11.0+cu130", {UNIFIED: SPLIT, CUDA: ""}, f"{CUDA}="),
        ("2.11.0+rocm7.0", {UNIFIED: "other:1", HIP: SPLIT}, f"{HIP}={SPLIT},"),
        ("2.5.1+cu124", {HIP: SPLIT}, f"{CUDA}="),
        ("2.5.1+cu124", {UNIFIED: SPLIT}, f"{CUDA}={SPLIT},"),
    ],
)
def test_advice_on_the_allocator_goes_in_a_variable_that_torch_reads(tmp_path, torch, environment, advised):
    facts = facts_of(tmp_path, versions={"torch": torch}, environment=environment)
    assert fix_lines([for_room.EXPANDABLE_SEGMENTS()], facts)[0].endswith(f"export {advised}expandable_segments:True")


def test_the_settings_are_those_that_ran_and_the_document_is_the_users(tmp_path):
    key = "train_micro_batch_size_per_gpu"
    given = {"config": {key: "auto"}, "path": "/job/ds.json"}
    config = facts_of(tmp_path, deepspeed_config={key: 4}, deepspeed_config_as_given=given).config
    assert (config.micro_batch, config.document, config.original_path) == (4, {key: "auto"}, "/job/ds.json")


@pytest.mark.parametrize("keys", [{"launcher": 3}, {"environment": []}, {"deepspeed_config_as_given": {"config": 1}}])
def test_a_key_of_the_wrong_type_is_named(tmp_path, keys):
    with pytest.raises(tracekit.TracekitError, match=next(iter(keys))):
        facts_of(tmp_path, **keys)


@pytest.mark.slow
def test_a_recordings_measured_memory_outside_torch_leaves_no_range_of_room():
    least, most = tracekit.analyze(FIXTURES / "recorded-zero3-oom").whatif().to_dict()["available_range_bytes"]
    assert least == most
