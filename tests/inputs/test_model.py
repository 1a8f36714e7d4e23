"""What `plan` is given, up to the point where a dry run would begin."""

import json
import sys
from unittest import mock

import pytest

import tracekit
from tracekit.inputs.model import model_config_at

CONFIG = {"model_type": "llama", "hidden_size": 64}


@pytest.fixture
def config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    return tmp_path / "config.json"


@pytest.fixture
def download(config):
    with mock.patch("huggingface_hub.hf_hub_download", return_value=str(config)) as download:
        yield download


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_is_found_in_its_folder_however_it_was_saved(config, encoding):
    config.write_text(json.dumps(CONFIG), encoding)
    assert model_config_at(str(config.parent)).document == CONFIG


@pytest.mark.slow
def test_only_the_config_of_a_named_model_is_fetched(download):
    assert model_config_at("owner/name").document == CONFIG
    assert download.call_args_list == [mock.call("owner/name", "config.json")]


@pytest.mark.slow
@pytest.mark.parametrize("path", ["private/config.json", "./private", "/private/model", "one/two/three"])
def test_a_mistyped_path_is_never_sent_to_the_hub(download, path):
    with pytest.raises(tracekit.TracekitError):
        model_config_at(path)
    assert not download.called


@pytest.mark.slow
def test_no_network_is_reported_with_its_remedy(download):
    download.side_effect = ConnectionError()
    with pytest.raises(tracekit.TracekitError, match=r"could not be reached.*path of its config\.json"):
        model_config_at("owner/name")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"model_type": ', "not valid JSON"),
        ('{"zero_optimization": {"stage": 2}}', "no model_type"),
        ('{"peft_type": "LORA", "r": 8}', "lora_rank=8"),
        ('{"model_type": "llama", "num_hidden_layers": 100000}', "above the limit"),
    ],
)
def test_another_file_is_refused(config, text, words):
    config.write_text(text)
    with pytest.raises(tracekit.TracekitError, match=words):
        model_config_at(config)


def test_a_missing_extra_is_named(config, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(tracekit.TracekitError, match=r"torch-tracekit\[plan\]"):
        tracekit.plan(config)


@pytest.mark.parametrize(
    ("settings", "subject"),
    [
        ({"fsdp": True, "zero_stage": 3}, "either FSDP or DeepSpeed"),
        ({"quantization": "nf4"}, "lora_rank"),
        ({"zero_stage": 2, "offload_optimizer": "cpu", "optimizer": "sgd"}, "offload"),
        ({"micro_batch": "2x"}, "no present value"),
        ({"precision": "fp8"}, "precision"),
    ],
)
def test_settings_that_cannot_hold_are_refused(config, settings, subject):
    with pytest.raises(tracekit.TracekitError, match=subject):
        tracekit.plan(config, **settings)
