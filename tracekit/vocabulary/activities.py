"""What a job can be doing. A run is a sequence of these, and only training has the phases of a step."""

from enum import Enum
from typing import NamedTuple


class Activity(Enum):
    """The values are those of `oom.during` in the JSON."""

    SETUP = "setup"
    TRAINING = "training"
    EVALUATION = "evaluation"  # This stands for any passes with no backward, so for inference too.
    GENERATION = "generation"
    SAVING = "checkpoint_save"
    LOADING = "checkpoint_load"
    UNKNOWN = None


# Each of these completes the sentence "out of memory ...".
WHEN = {
    Activity.SETUP: "during set-up",
    Activity.TRAINING: "in training",
    Activity.EVALUATION: "in evaluation",
    Activity.GENERATION: "in generation",
    Activity.SAVING: "while saving",
    Activity.LOADING: "while loading a checkpoint",
    Activity.UNKNOWN: "",
}
# Each names a band on a timeline.
NOUNS = {
    Activity.SETUP: "set-up",
    Activity.TRAINING: "training",
    Activity.EVALUATION: "evaluation",
    Activity.GENERATION: "generation",
    Activity.SAVING: "saving",
    Activity.LOADING: "loading a checkpoint",
}
# Advice on a training step is of no use in these.
OUTSIDE_TRAINING = (Activity.EVALUATION, Activity.GENERATION, Activity.SAVING, Activity.LOADING)


class Stretch(NamedTuple):
    """One activity, which lasts from the instant `start` until the next stretch begins."""

    activity: Activity
    start: int
