"""Fixes as tests read them."""

from tracekit.fixes.instructions import instructions


def fix_lines(fixes, facts):
    return [str(instruction) for instruction in instructions(fixes, facts)]


def codes(fix):
    """Returns the lines of code in a fix of the JSON, by where they go."""
    found = {}
    for edit in fix["edits"]:
        found.setdefault(edit["where"], []).extend(line.removesuffix(",") for line in edit["code"].splitlines())
    return found
