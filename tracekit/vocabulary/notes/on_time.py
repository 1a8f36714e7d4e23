"""Notes on what a trace cannot say of its steps."""

from tracekit.vocabulary.notes.note import NoteKind

NO_WORK = NoteKind(
    "The trace holds no operators and no kernels, so it shows no step. Record again, with the work inside the "
    "profiler's active steps."
)
NO_WHOLE_STEP = NoteKind(
    "The recorder ended the trace before a step was over, so it gives no step time. If it was at its limit of events, "
    "raise `record --max-events`."
)
NO_LAUNCHES = NoteKind(
    "The trace does not tie its kernels to their launches, so the GPU's idle time has no cause, steps end where the "
    "host's do, and there is no critical path. Record with both the CPU and the CUDA activity."
)
QUEUED_YET_IDLE = NoteKind(
    "For much of a step the GPU has work queued and runs none of it. Another process may share the GPU, or the trace "
    "may lack some kernels."
)
SILENT_UPDATE = NoteKind(
    "For much of a step the host runs no operator around its optimizer, as when it waits for NVMe. "
    "Give the job's DeepSpeed config too, which would tell."
)
