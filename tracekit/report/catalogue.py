"""What `tracekit explain` prints."""

from __future__ import annotations

import textwrap

from tracekit.categories import MEANINGS
from tracekit.rules.categories import BUILT_IN, older_total
from tracekit.rules.findings import catalogue

_WIDTH = 100


def overview() -> str:
    findings = [f"  {code:<20} {check.summary}" for code, check in catalogue().items()]
    categories = [f"  {name:<20} {meaning}" for name, meaning in MEANINGS.items()]
    hint = "tracekit explain NAME says more about a finding, a category, or a rule of the allocations table."
    return "\n".join(["Findings", *findings, "", "Categories", *categories, "", hint])


def topics() -> dict[str, str]:
    pages = {code: f"{code}: {check.summary}\n\n{check.explanation}" for code, check in catalogue().items()}
    for name, meaning in MEANINGS.items():
        rules = [f"  {rule.name}\n{_indented(rule.why)}" for rule in BUILT_IN if rule.category == name]
        pages[name] = "\n".join([f"{name}: {meaning}", "", "Rules, in the order they are tried:", *rules])
    pages |= {rule.name: f"{rule.name} gives {rule.category}\n{_indented(rule.why)}" for rule in BUILT_IN}
    return pages | {older_total.RULE: f"{older_total.RULE}\n{_indented(older_total.WHY)}"}


def _indented(text: str) -> str:
    return textwrap.fill(text, _WIDTH, initial_indent="      ", subsequent_indent="      ")
