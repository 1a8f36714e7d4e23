"""Lists what a program can rely on, one fact a line. Run it at a release to add to fixtures/released/interface.txt."""

import inspect
import re

import click
import msgspec

import tracekit
from tests.builders import FIXTURES
from tracekit.cli import main
from tracekit.parsers.stored import shape

RUN_TABLES = ("allocations", "operators", "modules", "timeline", "steps", "ranks", "findings")
DIFF_TABLES = ("categories", "sites", "parts", "operators")
# Under these keys are names that come from the capture, and not from the format.
KEYED_BY_DATA = re.compile(r"(by_category|\.set|\.activities|\.baseline)$")


def python_interface():
    for name in tracekit.__all__:
        public = getattr(tracekit, name)
        yield f"name {name}"
        if inspect.isfunction(public) or name in ("Rule", "GraphProfile", "TracekitError"):
            yield from arguments(name, public)
        if inspect.isclass(public):
            for member in {*vars(public), *getattr(public, "__annotations__", ())}:
                if not member.startswith("_"):
                    yield f"name {name}.{member}"
                    if inspect.isfunction(getattr(public, member, None)):
                        yield from arguments(f"{name}.{member}", getattr(public, member))


def arguments(name, function):
    parameters = inspect.signature(function).parameters.values()
    for position, parameter in enumerate(parameters):
        place = f" at {position}" if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
        yield f"argument {name}({parameter.replace(annotation=parameter.empty)}){place}"
    # A new argument that has no default would break every existing call.
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    required = [one.name for one in parameters if one.default is one.empty and one.kind not in variadic]
    yield f"required {name}({', '.join(required)})"


def command_line():
    for name, command in main.commands.items():
        yield f"command {name} requires {[one.name for one in command.params if one.required]}"
        for option in command.params:
            if isinstance(option, click.Option):
                kind = "flag" if option.is_flag else "values" if option.multiple else "value"
                yield from (f"option {name} {spelling} {kind}" for spelling in option.opts)
                yield from (f"choice {name} {option.opts[0]} {one}" for one in getattr(option.type, "choices", ()))


def keys(document, path):
    if isinstance(document, list):
        for entry in document:
            yield from keys(entry, f"{path}[]")
    elif isinstance(document, dict) and not KEYED_BY_DATA.search(path):
        for key, value in document.items():
            yield f"key {path}.{key}"
            yield from keys(value, f"{path}.{key}")


def results():
    names = ("oom-buckets", "oom-buckets-fixed", "time-zero2", "time-zero2-offload")
    failed, fixed, fast, slow = (tracekit.analyze(FIXTURES / name) for name in names)
    for analysis in (failed, slow):
        yield from keys(analysis.to_dict(), "analyze")
    for change in (tracekit.diff(fixed, failed), tracekit.diff(fast, slow)):
        yield from keys(change.to_dict(), "diff")
    yield from keys(failed.whatif().to_dict(), "whatif")
    for owner, result, tables in (("Analysis", fixed, RUN_TABLES), ("Diff", change, DIFF_TABLES)):
        for table in tables:
            schema = getattr(result, table).schema
            yield from (f"column {owner}.{table}.{column} {dtype}" for column, dtype in schema.items())


def baseline_keys():
    """The lines of fixtures/released/baseline-keys.txt. A field that is stored in a list has its position too."""
    found, pending = set(), [msgspec.inspect.type_info(shape.Baseline)]
    while pending:
        kind = pending.pop()
        pending += [*getattr(kind, "types", ()), *filter(None, [getattr(kind, "item_type", None)])]
        if isinstance(kind, msgspec.inspect.StructType) and kind.cls.__module__ == shape.__name__:
            for position, field in enumerate(kind.fields):
                place = f"[{position}]" if kind.array_like else ""
                found.add(f"{kind.cls.__name__}{place}.{field.encode_name}")
                pending.append(field.type)
    return found


def facts():
    return {*python_interface(), *command_line(), *results()}


if __name__ == "__main__":
    print(*sorted(facts()), sep="\n")
