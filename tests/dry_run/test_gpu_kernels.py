"""A dry run takes the kernels and casts of a GPU, though it runs on the CPU."""

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.dry_run.models import plan_of, tensors_of

HEADS, LENGTH = 8, 4096
SCORES = HEADS * LENGTH * LENGTH * 4


def attention(query):
    return functional.scaled_dot_product_attention(query, query, query)


def with_shared_keys(query):
    return functional.scaled_dot_product_attention(query, query[:, :2], query[:, :2], enable_gqa=True)


def with_broadcast_keys(query):
    return functional.scaled_dot_product_attention(query, query[:, :1], query[:, :1])


def forced_to_be_plain(query):
    with sdpa_kernel(SDPBackend.MATH):
        return attention(query)


@pytest.mark.parametrize(
    ("function", "arguments", "writes_scores"),
    [
        (attention, {"precision": "bf16"}, False),
        (attention, {"precision": "fp32"}, False),
        (with_shared_keys, {"precision": "bf16"}, False),
        (with_shared_keys, {"precision": "fp32"}, True),
        (with_shared_keys, {"precision": "bf16", "gpu": "T4"}, True),
        (with_broadcast_keys, {"precision": "bf16"}, True),
        (forced_to_be_plain, {"precision": "bf16"}, True),
    ],
)
def test_attention_writes_its_scores_only_where_no_fused_kernel_serves(function, arguments, writes_scores):
    assert (plan_of(function, 1, HEADS, LENGTH, 64, **arguments).peak_bytes > SCORES) == writes_scores


def test_dropout_saves_a_mask_of_one_byte_for_each_element():
    assert tensors_of(plan_of(functional.dropout), "native_dropout") == {("[8, 64]", "float32"), ("[8, 64]", "bool")}


@pytest.mark.parametrize(
    ("function", "operator", "dtype"),
    [
        (torch.relu, "relu", "bfloat16"),
        (torch.exp, "exp", "float32"),
        (lambda features: features.softmax(-1), "_softmax", "float32"),
        (lambda features: functional.layer_norm(features, [64]), "native_layer_norm", "float32"),
    ],
)
def test_autocast_has_the_types_that_torch_lists_for_cuda(function, operator, dtype):
    made = tensors_of(plan_of(function, precision="mixed"), operator)
    assert {kind for shape, kind in made if shape == "[8, 64]"} == {dtype}
