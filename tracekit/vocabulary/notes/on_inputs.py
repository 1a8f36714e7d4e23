"""Notes on the files that were given: repairs, and what was not used."""

from tracekit.vocabulary.notes.note import NoteKind

TRUNCATED = NoteKind(
    "The trace is truncated at byte {at:,}: it was read to its last whole event, and the true peak may be missing.",
    hides_evidence=True,
)
TRUNCATED_METADATA = NoteKind("The trace is truncated after its last event. Only metadata can be missing.")
DAMAGED_METADATA = NoteKind(
    "The JSON around the events is damaged. The events, and the metadata that could be read, were used."
)
REPAIRED_EVENTS = NoteKind(
    "Repaired {count:plural event} with text that JSON does not allow<, the first at byte {at:,}>."
)
REPAIRED_PATHS = NoteKind("Repaired {count:plural Windows path} whose backslashes had been read as escapes.")
UNREADABLE_EVENTS = NoteKind(
    "Left out {count:plural event} that could not be read<, the first at byte {at:,}>.", hides_evidence=True
)
OLD_PROFILER = NoteKind("The trace is from the profiler before Kineto: it has no memory events, copies or collectives.")
MOSTLY_PYTHON = NoteKind(
    "Python calls are nearly all of the trace. Keep imports and set-up outside the profiled steps."
)
LOG_TRUNCATED = NoteKind(
    "The log {name} is truncated: it was read as far as it goes, and an error may be missing.", hides_evidence=True
)
ARCHIVE_TRUNCATED = NoteKind(
    "The archive {name} is truncated or damaged: its last files may be cut or missing.", hides_evidence=True
)
RANKS_MISSING = NoteKind(
    "There is no capture of {noun} {ranks}< and {more:,} more>. The fullest or slowest rank may be missing.",
    hides_evidence=True,
)
SUBFOLDERS_UNREAD = NoteKind(
    "The captures in {names:list} were not read. Name a subfolder to have it read.", hides_evidence=True
)
FAILURE_IN_A_SUBFOLDER = NoteKind(
    "{name} shows a failure, and was not read with this run. If it is this run's log, name it too.", hides_evidence=True
)
EARLIER_ATTEMPTS = NoteKind("This is the latest attempt. Earlier ones are in {names:list}.", bears_on_a_diff=False)
OF_FILES = NoteKind("{names:list}: {note}")
LEFT_OUT = NoteKind("Left out {error}")
MORE_LEFT_OUT = NoteKind("Left out {count:plural more unreadable file}: {names:list}.")
PASSED_OVER = NoteKind("Passed over {count:plural file} of other kinds: {names:list}.", bears_on_a_diff=False)
OUTDONE = NoteKind("Another capture shows more of the same rank than {names:list}.")
RANKS_GUESSED = NoteKind(
    "Files that name no rank were taken for one rank where they use the same GPU. If they are of different ranks,"
    " put rankN in their names."
)
GRAPHS_LEFT_ASIDE = NoteKind("Graph profiles were left aside, since there are captures. Give them alone to see them.")
HIGHEST_GRAPH = NoteKind("{name} goes higher than {others:list}, and was used.")
CONFIG_CHOSEN = NoteKind("Used the DeepSpeed config {chosen}, not {other}<, which has another {key}>.")
CONFIG_NOT_THE_JOBS = NoteKind(
    "{name} was not used, since the job ran with another {key}. If it is the job's config all the same, name it too."
)
CONFIG_IS_LATER = NoteKind("{name} was not used, since it was written after the job had run.")
CONFIG_OVERRULED = NoteKind("The job ran with another {key} than {name} has. The log's was used.")
CONFIG_OF_ANOTHER_RUN = NoteKind("The DeepSpeed config seems to be of another run, and was not used: {evidence}.")
SILENT_LOG = NoteKind("{name} was read as a log, and says nothing about memory or step time.")
LOGS_MERGED = NoteKind("The logs {names:list} were read as one run.")
UNUSED_RULE = NoteKind("The rule {name} matched no allocation.")
