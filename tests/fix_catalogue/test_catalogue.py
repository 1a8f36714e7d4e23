"""The catalogue of fixes as a whole, and how one is worded for a job."""

import re
from string import Formatter

import pytest

from tests.advice import fix_lines
from tracekit.evidence.job import JobFacts
from tracekit.fix_catalogue import all_kinds, for_room, for_speed
from tracekit.fix_catalogue.wording import job_details
from tracekit.frameworks import registry
from tracekit.prose import fill

KINDS = {kind.identity: kind for kind in all_kinds()}
DEEPSPEEDS_WORDS = re.compile(r"(?i)deepspeed|zero_optimization|stage3_|overlap_comm|offload_(optimizer|param)|_bucket")


def details_of(text):
    return {name for _, name, _, _ in Formatter().parse(text) if name}


def test_identities_are_unique():
    assert len(KINDS) == len(all_kinds())


@pytest.mark.parametrize("framework", registry.FRAMEWORKS, ids=lambda framework: framework.name)
def test_a_framework_spells_only_fixes_that_exist_with_the_details_that_they_have(framework):
    for identity, text in framework.spellings.items():
        assert details_of(text) <= details_of(KINDS[identity].text) | set(job_details(JobFacts()))


def test_no_fix_that_holds_under_fsdp_names_a_setting_of_deepspeed():
    facts = JobFacts(frameworks=("fsdp",))
    assert [
        kind.identity for kind in all_kinds() if kind().applies_to(facts) and DEEPSPEEDS_WORDS.search(kind.text)
    ] == []


def test_no_fix_advises_an_unbounded_history():
    assert [kind.identity for kind in all_kinds() if "_record_memory_history" in kind.text] == []


@pytest.mark.parametrize(
    ("facts", "lines"),
    [
        (JobFacts(frameworks=("deepspeed",), overlap_comm=False), ["set zero_optimization.overlap_comm to true"]),
        (JobFacts(frameworks=("deepspeed",)), ["set zero_optimization.overlap_comm to true, if it is not"]),
        (JobFacts(), ["under DeepSpeed, set zero_optimization.overlap_comm to true, if it is not"]),
        (JobFacts(frameworks=("deepspeed",), overlap_comm=True), []),
        (JobFacts(shows_libraries=True), []),
    ],
)
def test_a_fix_is_offered_hedged_or_dropped_by_what_is_known(facts, lines):
    assert fix_lines([for_speed.OVERLAP_COLLECTIVES()], facts) == lines


def test_a_detail_is_text_and_never_a_template():
    (line,) = fix_lines([for_room.FIND_THE_KEEPER(site="<a> {site} {0}.py")], JobFacts())
    assert "made at <a> {site} {0}.py" in line


def test_an_optional_stretch_goes_with_its_detail():
    template = "lower it< from {present:elements}> to {size:bytes}, {count:plural time}"
    assert fill(template, {"present": 500_000_000, "size": 2048, "count": 1}) == "lower it from 5e8 to 2 KiB, 1 time"
    assert fill(template, {"present": None, "size": 2048, "count": 2}) == "lower it to 2 KiB, 2 times"
