"""Every way in which tracekit words a fix, and the code in those words."""

import json
import re
from functools import cache
from importlib.metadata import version
from itertools import combinations, product
from pathlib import Path
from typing import NamedTuple

from tracekit.evidence.job import JobFacts
from tracekit.fix_catalogue import all_kinds, for_settings
from tracekit.fix_catalogue.wording import framework_that_spells, job_details, word
from tracekit.frameworks import registry
from tracekit.frameworks.deepspeed.config import DeepSpeedConfig
from tracekit.vocabulary.edits import Place

_BRACKETS = r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"
_VALUE = r'(?:"[^"]*"|true\b|false\b|\d[\de.]*\b)'
_NAME = r"[A-Za-z_][\w.]*\w"
# The first of these to match is taken. A group that has a name is a mere name, and the rest are lines to paste.
_CODE = re.compile(
    "|".join(
        (
            r"`tracekit [^`]*`",
            r"from [\w.]+ import \w+|import \w+\.[\w.]*\w",
            r"%\w+(?: -\w+)* \w+",
            r"(?:(?:docker run|\w+-smi topo|(?<![\w'])[a-z][\w-]*) | )--?[a-zA-Z][\w=-]*(?: \| grep -i '[^']*')?",
            rf"\w+=lambda [^:]*: (?:{_BRACKETS}|[\w.])+",
            r"(?<![\w.])\.?(?P<call>\w+)\(\)(?!\.\w)",
            rf"(?:{_NAME}(?:=| = ))?\.?{_NAME}{_BRACKETS}(?:\.[\w.]+{_BRACKETS})*",
            rf'{_NAME}(?:=| = )(?:"[^"]*"|[\w.:,]*\w)',
            rf'(?:"\w+": |(?=[\w.]*[_.]){_NAME}(?:: | (?:(?:back )?from \S+ )?(?:to |at )?)){_VALUE}',
            rf"(?P<name>\b(?=[\w.]*(?:_|[a-z]\.[a-zA-Z]{{2}})){_NAME})",
        )
    )
)
# These stand for the details that findings give. Any other is left out, or is a plain word.
_DETAILS = {
    "present": 8,
    "size": 4,
    "factor": 2,
    "length": 1,
    "steps": 2,
    "total": 64,
    "live": 0,
    "reuse": 0,
    "rank": 4,
    "step": 9,
    "other": "other",
    "key": "overlap_comm",
    "value": "false",
    "block": "offload_optimizer",
    "assignment": "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
    "blocks": "offload_optimizer",
    "dtype": "bfloat16",
    "short": "bf16",
}
_OPTIONAL = re.compile(r"<[^<>]*>")


class Wording(NamedTuple):
    fix: str  # This is the fix's identity, after the name of the framework that spells it, as in "trl: chunk-loss".
    lines: tuple[str, ...]  # These are calls, settings with their values, and commands.
    names: tuple[str, ...]  # These are arguments and settings that are only named.


def code_in(text):
    """Returns the lines and the names in a text."""
    found = list(_CODE.finditer(text))
    lines = tuple(one[0].strip("` ") for one in found if not one.lastgroup)
    return lines, tuple(one[one.lastgroup] for one in found if one.lastgroup)


def code_of(words):
    """Returns the lines and the names in all of a fix's words."""
    found = [code_in(words.claim)]
    for edit in words.edits:
        found += [_code_of_edit(edit), code_in(edit.detail)]
    found += map(code_in, words.caveats)
    return tuple(line for lines, _ in found for line in lines), tuple(name for _, names in found for name in names)


def _code_of_edit(edit):
    """A member of DeepSpeed's config becomes a line for each of its keys, and an argument or an import stays whole."""
    if edit.place is Place.CONFIG and edit.code.startswith('"'):
        block = re.match(r"under ([\w.]+)( and [\w.]+)?$", edit.detail)
        return tuple(_settings_in(json.loads(f"{{{edit.code}}}"), f"{block[1]}." if block else "")), ()
    if re.match(r"tracekit |from |\w+=", edit.code):
        return (edit.code,), ()
    return code_in(edit.code)


def _settings_in(block, prefix):
    for key, value in block.items():
        if isinstance(value, dict):
            yield from _settings_in(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key} to {json.dumps(value)}"


def example_of(kind):
    """Returns the fix with a value for each detail that its general words need."""
    required = re.findall(r"(?<!\{)\{(\w+)", _OPTIONAL.sub("", " ".join(templates_of(kind.words))))
    given = job_details(JobFacts())
    details = _DETAILS | ({"key": "pin_memory"} if "block" in required else {})
    if kind is for_settings.SET_IN_THE_JOB:  # It is for the settings that no config has a key for.
        details |= {"key": "a setting", "value": "its value"}
    return kind(**{name: "it" for name in required if name not in given} | details)


def templates_of(words):
    if isinstance(words, str):
        return [words]
    return [words.claim, words.caveat, *(text for edit in words.edits for text in (edit.code, edit.detail))]


def _jobs(kind):
    """Yields each framework that bears on a fix, alone and in pairs, with its release known and unknown."""
    names = [one.name for one in registry.FRAMEWORKS if kind.identity in one.spellings or one.renamings]
    names += ["deepspeed", "accelerate"]
    releases = (None, {"transformers": version("transformers")})
    for frameworks, versions in product([(), *combinations(names, 1), *combinations(names, 2)], releases):
        yield JobFacts(frameworks=frameworks, versions=versions)
    for accelerator in ("hip", "xpu", "npu", "mps"):
        yield JobFacts(accelerator=accelerator)
    yield JobFacts(platform="win32")
    yield JobFacts(config=DeepSpeedConfig(Path("ds_config.json"), {"optimizer.type": "Muon"}), zero_stage=2)


@cache
def all_wordings():
    found = set()
    for kind in all_kinds():
        fix = example_of(kind)
        for facts in filter(fix.applies_to, _jobs(kind)):
            speller = framework_that_spells(kind, facts)
            name = f"{speller.name}: {kind.identity}" if speller else kind.identity
            found.add(Wording(name, *code_of(word(fix, facts))))
    return sorted(found)
