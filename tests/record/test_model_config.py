"""What a recording stores of a transformers model, for a later dry run."""

import peft
import pytest
import torch
import transformers

from tracekit.record.model_config import describe_model
from tracekit.record.owners import find_owners


@pytest.fixture
def model():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, vocab_size=64, hub_token="secret")
    config._name_or_path = "/home/someone/llama"
    return transformers.LlamaForCausalLM(config).to(torch.bfloat16)


def test_the_model_under_adapters_is_described_without_its_path_or_a_secret(model):
    described = describe_model(peft.get_peft_model(model, peft.LoraConfig(r=4)))
    assert (described["lora_rank"], described["weight_bytes"]) == (4, 2)
    assert described["config"]["architectures"] == ["LlamaForCausalLM"]
    assert described["config"]["hub_token"] == "***"
    assert "someone" not in str(described)


def test_a_module_without_one_has_no_description():
    assert describe_model(torch.nn.Linear(2, 2)) is None


def test_a_model_that_has_outlived_its_optimizer_is_still_found(model, monkeypatch):
    monkeypatch.setattr("tracekit.record.owners.tracked_objects", lambda: list(model.modules()))
    assert find_owners().model["config"]["vocab_size"] == 64
