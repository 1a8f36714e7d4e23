"""An edited config reads as the new document, and keeps all of its text that the change does not touch."""

import json
import re

import hjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tracekit.parsers.config_text import with_changes

VALUES = st.sampled_from([True, None, 1, 2.5, "auto", "a, b # c", [1, 2]])
KEYS = st.sampled_from("abcd")
BLOCKS = st.recursive(st.dictionaries(KEYS, VALUES), lambda inner: st.dictionaries(KEYS, VALUES | inner), max_leaves=8)


def with_comments(text):
    return "".join(f"{line} // after {number}\n# below {number}\n" for number, line in enumerate(text.splitlines()))


def without_braces(document):
    return hjson.dumps(document).strip()[1:-1] if document else "{}"


JSON_STYLES = [json.dumps, lambda document: json.dumps(document, indent=4).replace("\n", "\r\n")]
HJSON_STYLES = [
    hjson.dumps,
    without_braces,
    lambda document: with_comments(json.dumps(document, indent=2)),
    lambda document: with_comments(json.dumps(document, indent=2)).replace("\n", "\r"),
]


@pytest.mark.slow
@settings(max_examples=300)
@given(BLOCKS, BLOCKS, st.sampled_from(JSON_STYLES + HJSON_STYLES))
def test_any_edit_reads_as_the_new_document_and_loses_no_comment(before, after, style):
    text = style(before)
    edited = with_changes(text, before, after)
    assert (json.loads if style in JSON_STYLES else hjson.loads)(edited) == after
    # Only the comments inside a value that goes can go with it.
    if not any(isinstance(value, dict | list) for value in before.values()):
        assert re.findall(r"(?:after|below) \d+", edited) == re.findall(r"(?:after|below) \d+", text)


@pytest.mark.parametrize(
    ("after", "edited"),
    [
        ({"lr": 3e-4, "stage": 3}, '{\n\t"lr": 3e-4, // Tuned.\n\t"stage": 3 // Why.\n}'),
        ({"lr": 3e-4}, '{\n\t"lr": 3e-4 // Tuned.\n\t// Why.\n}'),
        ({"lr": 3e-4, "stage": 2, "a": 1}, '{\n\t"lr": 3e-4, // Tuned.\n\t"stage": 2, // Why.\n\t"a": 1\n}'),
    ],
)
def test_the_layout_and_the_spelling_of_numbers_stay(after, edited):
    text = '{\n\t"lr": 3e-4, // Tuned.\n\t"stage": 2 // Why.\n}'
    assert with_changes(text, {"lr": 3e-4, "stage": 2}, after) == edited
