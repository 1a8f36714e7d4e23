"""Small models to plan, and the real runs that plans are held to."""

import json

import polars as pl
import torch

import tracekit
from tests.builders import FIXTURES

RUNS = {run["name"]: run for run in json.loads((FIXTURES / "planned-runs.json").read_text())}
LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 8000,
    "max_position_embeddings": 65536,
}


def saved(folder, document, name="config.json"):
    (folder / name).write_text(json.dumps(document))
    return folder / name


def plan_llama(folder, deepspeed=None, **arguments):
    config = deepspeed and saved(folder, deepspeed, "ds_config.json")
    return tracekit.plan(saved(folder, LLAMA), config, **{"sequence_length": 256} | arguments)


class Applying(torch.nn.Module):
    """Returns the mean of a function of one linear layer's output."""

    def __init__(self, function, width=64):
        super().__init__()
        self.linear, self.function = torch.nn.Linear(width, width, bias=False), function

    def forward(self, features):
        return self.function(self.linear(features)).float().mean()


def plan_of(function, *shape, **arguments):
    shape = shape or (8, 64)
    return tracekit.plan(Applying(function, shape[-1]), inputs=torch.empty(shape, device="meta"), **arguments)


def tensors_of(plan, operator):
    """Returns the shape and type of what an operator made."""
    rows = plan.analysis.allocations.filter(pl.col("operator") == f"aten::{operator}").select("shape", "dtype")
    return set(rows.drop_nulls().iter_rows())


def notes_of(answer):
    return " ".join(answer.to_dict()["notes"])
