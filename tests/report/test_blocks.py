"""Blocks, as each renderer draws them."""

from tracekit.fixes.instructions import Instruction
from tracekit.report import html, markdown, terminal
from tracekit.report.blocks import Advice, Headline, Notes, Row, Screen, Table

RAGGED = Table([Row("a", ["1", "22"], "why"), Row("b", ["333"], strong=True), Row("c", [], "none")], ["x", "y"])


def test_the_terminal_aligns_figures_on_the_right_in_ragged_rows():
    assert terminal.render([RAGGED]).splitlines() == [
        "                            x   y",
        "  a                         1  22   why",
        "  b                       333",
        "  c                                 none",
    ]


def test_markdown_gives_ragged_rows_every_column():
    assert markdown.render([RAGGED]).splitlines() == [
        "|  | x | y |  |",
        "|---|--:|--:|---|",
        "| a | 1 | 22 | why |",
        "| **b** | **333** |  |  |",
        "| c |  |  | none |",
    ]


def test_every_field_of_every_block_stays_text_in_html():
    name = "<i>{{ 1 }}\x1b"
    blocks = [
        Headline(name, "error", [name], name),
        Table([Row(name, [name], name)], [name], name),
        Advice([Instruction(name)], [name]),
        Notes([name]),
    ]
    markup = html.for_notebook(Screen(blocks))
    assert markup.count(r"&lt;i&gt;{{ 1 }}\x1b") == 3 + 5 + 2 + 1
    assert "<i>" not in markup
