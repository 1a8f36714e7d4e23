"""DeepSpeed configs, in files and as logs print them."""

import json

import pytest

import tracekit
from tests.builders import notes
from tests.files import parse, write
from tests.parsers.log.test_oom_messages import MODERN, PREFIXES
from tracekit.evidence.log import Log
from tracekit.frameworks.deepspeed import config_keys
from tracekit.inputs.by_rank import sort_inputs
from tracekit.parsers.bounds import Bounds

DOCUMENT = {
    "train_batch_size": 8,
    "bf16": {"enabled": True},
    "zero_optimization": {"stage": 2, "overlap_comm": True, "reduce_bucket_size": 200_000_000},
}
JSON = json.dumps(DOCUMENT, indent=4)
PRINT = "[2026-01-01 10:00:00,123] [INFO] [config.py:1000:print]   "


def config_of(*paths):
    return sort_inputs(paths, Bounds()).facts.config


@pytest.mark.parametrize(
    "data",
    [
        JSON.encode("utf-8-sig"),
        JSON.replace("\n", "\r\n").encode("utf-16"),
        JSON.replace("\n", "\r"),
        JSON.replace("200000000", "2e8"),
        JSON.replace("200000000", "2.000000E+08"),
        JSON.replace("200000000", '"2e8"').replace("true", '"true"').replace(": 2,", ': "2",'),
        JSON.replace("200000000", "200000000, // elements") + "\n# the end",
        "/* one */ /* two */\n# three\n" + JSON,
        JSON.replace('"', "'"),
        f"```json\n{JSON}\n```\n",
        JSON.replace('"', "").replace(",", ""),
        JSON.replace('"', "").replace(",", "")[1:-1],
        JSON.replace('"bf16"', '"bfloat16"'),
    ],
    ids=lambda _: "",
)
def test_however_it_was_saved_a_config_reads_the_same(tmp_path, data):
    assert parse(tmp_path, data).given == {
        "train_batch_size": 8,
        "bf16.enabled": True,
        config_keys.STAGE: 2,
        config_keys.OVERLAP: True,
        config_keys.BUCKET: 200_000_000,
    }


def test_defaults_and_old_aliases(tmp_path):
    zero = {"stage": 3, "cpu_offload": True, "offload_param": {}, "max_live_parameters": 2e9}
    config = parse(tmp_path, json.dumps({config_keys.MICRO_BATCH: "auto", "zero_optimization": zero}))
    assert (config.stage, config.micro_batch, config.overlap_comm) == (3, None, True)
    assert (config.offload_optimizer, config.offload_param) == (True, False)
    assert (config.reduce_bucket_size, config.count(config_keys.MAX_LIVE)) == (5e8, 2e9)
    assert parse(tmp_path, '{"zero_optimization": true}').stage == 1


@pytest.mark.parametrize(("version", "pinned"), [("0.19.4", False), ("0.19.5+abc", True), ("unknown", None)])
def test_pinning_by_default_depends_on_the_release(tmp_path, version, pinned):
    zero = {"stage": 2, "cpu_offload": True, "cpu_offload_use_pin_memory": True}
    write(tmp_path, json.dumps({"zero_optimization": zero}), "ds.json")
    write(tmp_path, f"DeepSpeed info: version={version}, git-hash=x", "job.log")
    assert config_of(tmp_path).get(config_keys.OFFLOAD_OPTIMIZER + ".pin_memory") is pinned


def test_auto_is_unknown_until_a_log_gives_the_hidden_size(tmp_path):
    keys = config_keys.BUCKET, config_keys.PREFETCH, config_keys.PERSISTENCE
    write(
        tmp_path,
        json.dumps({"zero_optimization": {key.removeprefix(config_keys.ZERO): "auto" for key in keys}}),
        "ds.json",
    )
    assert [config_of(tmp_path).count(key) for key in keys] == [None] * 3
    write(tmp_path, 'Model config LlamaConfig {\n  "hidden_size": 1000,\n}\n', "job.log")
    assert [config_of(tmp_path).count(key) for key in keys] == [1_000_000, 900_000, 10_000]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (": 2,", ": 4,", "stage is '4'"),
        ("200000000", '"200MB"', "reduce_bucket_size is '200MB'"),
        ("200000000", "-1", "reduce_bucket_size is '-1'"),
        ("true,", "True,", "overlap_comm is 'True,'"),
        ('"stage"', '"offload_optimizer": {"device": "CPU"}, "stage"', "device is 'CPU'"),
        ('"stage"', '/* "stage"', "not valid JSON or HJSON"),
        ("    }\n}", "", "not valid JSON or HJSON"),
    ],
)
def test_what_deepspeed_would_reject_is_not_guessed_at(tmp_path, old, new, cause):
    with pytest.raises(tracekit.TracekitError, match=cause):
        parse(tmp_path, JSON.replace(old, new))


def test_a_trainers_state_and_yaml_are_no_configs(tmp_path):
    write(tmp_path, '{"epoch": 1, "global_step": 5, "log_history": [], "train_batch_size": 8}', "trainer_state.json")
    assert isinstance(parse(tmp_path, "zero_optimization:\n  stage: 3\n", "ds.yaml"), Log)
    assert config_of(tmp_path) is None
    assert parse(tmp_path, '{"train_batch_size": 8, "fp16": {"enabled": true}}').weight_bytes == 2


@pytest.mark.parametrize("prefix", [*PREFIXES, "pod/trainer | "])
def test_the_users_json_in_a_log(tmp_path, prefix):
    lines = [prefix + line for line in f"{PRINT}json = {JSON.replace('200000000', '2.000000e+08')}".split("\n")]
    lines[3:3] = [" 10%|#  | 1/10 [00:01<00:09,  1.0it/s]", "Time to load utils op: 0.29 seconds"]
    assert parse(tmp_path, "\n".join(lines)).facts.config.document == DOCUMENT


@pytest.mark.parametrize(
    "printed",
    [
        "stage=3 reduce_bucket_size=200,000,000 overlap_comm=False offload_param=None "
        "offload_optimizer=DeepSpeedZeroOffloadOptimizerConfig(device='cpu', nvme_path=None, pin_memory=True) "
        "prefetch_bucket_size=7 cpu_offload=None",
        "stage=3 reduce_bucket_size=200000000 overlap_comm=False offload_optimizer=DeepSpeedZeroOffloadOptimizerConfig("
        "device=<OffloadDeviceEnum.nvme: 'nvme'>, nvme_path=PosixPath('/nvme'), pin_memory=True) "
        "prefetch_bucket_size=7",
        '{\n"stage": 3,\n"reduce_bucket_size": 2.000000e+08,\n"overlap_comm": false,\n"offload_param": null,\n'
        '"offload_optimizer": {\n"device": "cpu",\n"pin_memory": true\n},\n"prefetch_bucket_size": 7\n}',
    ],
    ids=["fields", "enums-and-paths", "json"],
)
def test_the_engines_own_fields_in_a_log(tmp_path, printed):
    lines = ["fp16_enabled ........ True", f"{config_keys.MICRO_BATCH}  4", f"zero_config ........ {printed}"]
    text = "".join(f"{PRINT}{line}\n" for line in lines)
    config = parse(tmp_path, text).facts.config
    assert (config.stage, config.reduce_bucket_size, config.overlap_comm, config.count(config_keys.PREFETCH)) == (
        3,
        2e8,
        False,
        7,
    )
    assert (config.offload_optimizer, config.offload_param, config.weight_bytes, config.micro_batch) == (
        True,
        False,
        2,
        4,
    )
    assert config.get(config_keys.OFFLOAD_OPTIMIZER + ".pin_memory") is True


def test_the_log_outranks_a_file_that_was_edited_since(tmp_path):
    write(tmp_path, JSON.replace("200000000", "5"), "ds.json")
    write(tmp_path, f"{PRINT}json = {JSON}\n{MODERN}", "job.log")
    assert config_of(tmp_path).reduce_bucket_size == 2e8
    assert "ds.json was not used" in notes(tracekit.analyze(tmp_path))
    assert "The log's was used" in notes(tracekit.analyze(tmp_path, tmp_path / "ds.json"))
