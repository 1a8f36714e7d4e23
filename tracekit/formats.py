"""The names and versions of the files that tracekit stores. A version changes only if old readers would misread."""

SIDECAR_FORMAT = "tracekit-sidecar"
SIDECAR_VERSION = 1
STEPS_FORMAT = "tracekit-steps"
STEPS_VERSION = 1
GRAPH_FORMAT = "tracekit-graph"
GRAPH_VERSION = 1
PLAN_FORMAT = "tracekit-plan"
PLAN_VERSION = 1
# Every document of --json has the first under `schema`. That of `analyze` has the second under `baseline`.
JSON_SCHEMA = 1
BASELINE_VERSION = 1

# `tracekit record` adds these lines to the job's log. A log that has the first and not the last is not whole.
LOG_BEGAN = "[tracekit] The job began."
LOG_GAP = "[tracekit] Output was left out here"
LOG_ENDED = "[tracekit] The job ended with exit status"

# A trace holds an annotation of this name if the recorder had to end it before a step was over.
TRACE_CUT = "tracekit: the trace ends inside a step"
# The files of an earlier attempt are moved to a subfolder of this name, and a number.
ATTEMPT_FOLDER = "attempt"

# A stored model config has an infinity as transformers 5 writes one, {"__float__": "Infinity"}, since JSON has none.
SPECIAL_FLOAT = "__float__"
