"""How a framework is recognised in a capture."""

import re

import pytest

from tracekit.frameworks import registry


@pytest.mark.parametrize(
    ("file", "framework", "is_used"),
    [
        ("/job/exploration/train.py", "peft", False),
        ("/home/lora/no_lora.py", "peft", False),
        ("~/peft/tuners/lora/layer.py", "peft", True),
        ("~/litgpt/lora.py", "peft", True),
        ("~/deepspeed/module_inject/auto_ep_layer.py", "a mixture of experts", True),
    ],
)
def test_a_framework_is_known_by_its_own_files(file, framework, is_used):
    (known,) = registry.frameworks_named([framework])
    assert bool(re.search(known.signature.file, file)) == is_used
