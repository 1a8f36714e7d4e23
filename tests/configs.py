"""Written configs for jobs that exist only as a config and a few facts."""

from dataclasses import replace
from pathlib import Path

from tracekit.evidence.job import FactSource, JobFacts
from tracekit.frameworks.deepspeed import config_keys
from tracekit.frameworks.deepspeed.config import DeepSpeedConfig, Origin
from tracekit.memory.job_facts import stated_facts
from tracekit.memory.model_state import stated_scenario
from tracekit.parsers.deepspeed_config import settings_of
from tracekit.runs.making_changes import with_written_config
from tracekit.settings import parse_changes
from tracekit.whatif.changed_job import changed_scenario
from tracekit.whatif.configs.writer import changed_config
from tracekit.whatif.estimate import PeakEstimate

MICRO, STEPS, TOTAL = config_keys.BATCH_KEYS
TRAINER = ("transformers", "accelerate", "trainer")
AUTO_BATCH = dict.fromkeys(config_keys.BATCH_KEYS, "auto")
# The default bucket would take 2 GB of the host on each rank of a real job.
SMALL_BUCKET = {"reduce_bucket_size": 10_000}


def with_zero(stage, outside=None, **zero):
    """Returns a config with a micro-batch of 4 and no accumulation."""
    return {MICRO: 4, "zero_optimization": {"stage": stage, **SMALL_BUCKET, **zero}, **(outside or {})}


def write(document, **job):
    """Returns the changed config. The arguments are those of `_change`."""
    return changed_config(*_change(document, **job))


def fix_with(document, **job):
    """Returns the instruction that goes with the written config."""
    facts, now, estimate = _change(document, **job)
    return with_written_config(None, changed_config(facts, now, estimate), Path("new.json"), facts, now)


def edits_beside(document, **job):
    """Returns the lines of code that go with the written config."""
    _, *edits = fix_with(document, **job).edits
    return [line.removesuffix(",") for edit in edits for line in edit.code.splitlines()]


def _change(document, *, ranks=2, frameworks=(), ran=None, origin=Origin.FILE, pin_memory=None, **settings):
    """`ran` has the values that the job filled in, and `ranks` may be unknown."""
    config = DeepSpeedConfig(Path("ds_config.json"), settings_of(document) | (ran or {}), None, document, origin)
    facts = stated_facts(JobFacts().with_defaults(FactSource.CONFIG, config=config))
    facts = facts.using(FactSource.CAPTURE, *frameworks)
    facts = facts.with_defaults(FactSource.CAPTURE, world_size=ranks, shows_libraries=True)
    # With nothing sharded, the predictor takes the job for one rank.
    is_known = ranks is not None or config.stage == 0
    now = replace(stated_scenario(facts, None), parameters=10**9, world_size_known=is_known)
    changes = parse_changes(settings)
    after = changed_scenario(now, changes)
    if pin_memory is not None:
        changes["pin_memory"] = pin_memory
    return facts, now, PeakEstimate(changes, after, 0, {}, "backward", 0, 0, None, None, None, None)


def said(written, kind):
    """Returns the details of the note of this kind, or None if there is none."""
    return next((dict(note.details) for note in written.notes if note.kind == kind), None)
