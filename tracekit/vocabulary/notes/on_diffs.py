"""Notes on how far two runs can be compared. A side is "A" or "B"."""

from tracekit.vocabulary.notes.note import NoteKind

OF_SIDE = NoteKind("{side}: {note}")
FAILURE = NoteKind("{side}: {title}<; {evidence}>.")
NO_CAUSE_GIVEN = NoteKind("The figures are compared, but no cause is given for {what}, since {obstacle}.")
RANKS_LEFT_OUT = NoteKind("Rank {ranks:list} is left out of both runs, since one lacks it.")
MEMORY_OF_ONE = NoteKind("Memory is not compared: only one of the runs recorded it for this kind of device.")
PEAK_OF_ONE = NoteKind("Memory is not compared: {side} has no history, and so no peak.")
AT_THE_DUMPS = NoteKind("Neither snapshot has a history, so memory is compared at the dumps, and not at the peaks.")
MEASURED_UNALIKE = NoteKind(
    "One peak is a trace's, in whole blocks, and the other a snapshot's: under 5% is taken for noise."
)
CATEGORIES_OF_ONE = NoteKind("Only one of the peaks is from a capture, so the categories cannot be compared.")
PEAK_CUT_SHORT = NoteKind("{side} ran out of memory, so its peak is less than it needs.")
FULLEST_DEVICES = NoteKind("Memory is that of the fullest device of each run: {a} in A, and {b} in B.")
TIMED_UNALIKE = NoteKind("Step time is not compared: the runs measured it in different ways.")
TIME_OF_ONE = NoteKind("Step time is not compared: only {side} has it.")
STEPS_LEFT_OUT = NoteKind("{side}: left out {count:plural step} ({reason}).")
SINGLE_STEPS = NoteKind("Each run has one step, so their spread is unknown, and a change under 10% is taken for noise.")
STACKS_IN_ONE = NoteKind("Only one trace was recorded with stacks, which slows its host side.")
STACKS_IN_BOTH = NoteKind(
    "Both traces were recorded with stacks, which inflates time in Python. Time runs without them."
)
ONLY_FIRST_STEP = NoteKind("{side}'s only step is the profiler's first, and may hold warm-up.")
PACE_SETTERS = NoteKind("Step time is that of the device that sets the pace of each run: {a} in A, and {b} in B.")
