"""The catalogue of fixes as a whole, and how one is worded for a job."""

import re
from string import Formatter

import pytest

from tests.advice import fix_lines
from tests.applied.wordings import templates_of
from tracekit.evidence.job import JobFacts
from tracekit.fix_catalogue import all_kinds, for_room, for_settings, for_speed
from tracekit.fix_catalogue.wording import job_details
from tracekit.fixes.instructions import instructions
from tracekit.frameworks import registry
from tracekit.prose import fill

KINDS = {kind.identity: kind for kind in all_kinds()}
# These come with a fix, though its general words do not use them.
GIVEN_TOO = {"set-batch": {"steps"}}
DEEPSPEEDS_WORDS = re.compile(r"(?i)deepspeed|zero_optimization|stage3_|overlap_comm|offload_(optimizer|param)|_bucket")


def text_of(words):
    return " ".join(templates_of(words))


def details_of(words):
    return {name for _, name, _, _ in Formatter().parse(text_of(words)) if name}


def test_identities_are_unique():
    assert len(KINDS) == len(all_kinds())


@pytest.mark.parametrize("framework", registry.FRAMEWORKS, ids=lambda framework: framework.name)
def test_a_framework_spells_only_fixes_that_exist_with_the_details_that_they_have(framework):
    for identity, text in framework.spellings.items():
        assert details_of(text) <= details_of(KINDS[identity].words) | set(job_details(JobFacts())) | GIVEN_TOO.get(
            identity, set()
        )


def test_no_fix_that_holds_under_fsdp_names_a_setting_of_deepspeed():
    facts = JobFacts(frameworks=("fsdp",))
    # Those that only make a setting are never offered by themselves.
    offered = [kind for kind in all_kinds() if kind not in vars(for_settings).values() and kind().applies_to(facts)]
    assert [kind.identity for kind in offered if DEEPSPEEDS_WORDS.search(text_of(kind.words))] == []


def test_no_fix_advises_an_unbounded_history():
    assert [kind.identity for kind in all_kinds() if "_record_memory_history" in text_of(kind.words)] == []


@pytest.mark.parametrize(
    ("facts", "lines"),
    [
        (JobFacts(frameworks=("deepspeed",), overlap_comm=False), ["reduce the gradients while backward goes on"]),
        (JobFacts(frameworks=("deepspeed",)), ["reduce the gradients while backward goes on, if that is not so"]),
        (JobFacts(), ["under DeepSpeed, reduce the gradients while backward goes on, if that is not so"]),
        (JobFacts(frameworks=("deepspeed",), overlap_comm=True), []),
        (JobFacts(shows_libraries=True), []),
    ],
)
def test_a_fix_is_offered_hedged_or_dropped_by_what_is_known(facts, lines):
    assert [fix.claim for fix in instructions([for_speed.OVERLAP_COLLECTIVES()], facts)] == lines


def test_a_detail_is_text_and_never_a_template():
    (line,) = fix_lines([for_room.FIND_THE_KEEPER(site="<a> {site} {0}.py")], JobFacts())
    assert "made at <a> {site} {0}.py" in line


def test_an_optional_stretch_goes_with_its_detail():
    template = "lower it< from {present:elements}> to {size:bytes}, {count:plural time}"
    assert fill(template, {"present": 500_000_000, "size": 2048, "count": 1}) == "lower it from 5e8 to 2 KiB, 1 time"
    assert fill(template, {"present": None, "size": 2048, "count": 2}) == "lower it to 2 KiB, 2 times"
