"""What a trial is, and the lines that it is handed."""

import ast
import json
import re
from collections.abc import Callable
from typing import NamedTuple

# A trial of a command, or of anything else that no model takes part in, runs once.
NO_MODEL = (None,)
_SETTING = re.compile(r'"?([\w.]+)"?:? .*?(\S+)')


class Trial(NamedTuple):
    function: Callable
    fixes: tuple[str, ...]
    models: tuple


TRIALS = []


def trial(models, *fixes):
    """Has a function called for each wording of these fixes on each model, with the model and the wording's lines.

    A fix that gains a line no longer fits the function's parameters, and a line that the function does not run fails.
    """

    def register(function):
        TRIALS.append(Trial(function, fixes, models))
        return function

    return register


class Line:
    """A piece of code, in the very words that a user reads."""

    def __init__(self, text):
        self.text, self.was_run = text, False

    def take(self):
        self.was_run = True
        return self.text

    def run(self, *dots, **names):
        """Returns an expression's value, or the names after a statement. `dots` stand in for "..." in a call."""
        import torch

        source = self.take().replace("...", "*dots")
        names = {"torch": torch, "dots": dots} | names
        if isinstance(ast.parse(source).body[0], ast.Expr):
            return eval(source, names)
        exec(source, names)
        return names

    def keywords(self, **names):
        """Returns a line such as fused=True as arguments."""
        return Line(f"dict({self.take()})").run(**names)

    def setting(self):
        """Returns the key and the value of a line such as "overlap_comm to true"."""
        key, value = _SETTING.fullmatch(self.take()).groups()
        return key, json.loads(value)

    def variable(self):
        return dict([self.take().split("=", 1)])
