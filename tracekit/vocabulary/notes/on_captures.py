"""Notes on what a run's captures and logs cannot show."""

from tracekit.vocabulary.notes.note import NoteKind

NO_HISTORY = NoteKind("Allocations were not recorded: {fix}.", bears_on_a_diff=False)
OLDER_MEMORY = NoteKind(
    "before_capture is memory older than the recording. To name it, record from before the model is built.",
    bears_on_a_diff=False,
)
UNJOINED = NoteKind(
    "The trace and the snapshot share no allocations: they are of two runs, or of two stretches of one."
)
NO_KERNELS = NoteKind(
    "The trace has no kernels, so its time cannot be divided. Add ProfilerActivity.CUDA to its activities."
)
NO_STEPS = NoteKind("The trace marks no steps, and counts as one. Give the profiler a schedule, and call its step().")
UNKNOWN_CAPACITY = NoteKind(
    "PyTorch could reach {reach:bytes}. If the GPU is much larger, give the log: it names what held the rest."
)
WRAPPED = NoteKind(
    "The history has probably wrapped: {older:bytes} is older than its first entry. `tracekit record` keeps the start."
)
BOTH_ENDS = NoteKind("The history holds the job's first steps and its last, and not those between.")
PEAK_NOT_KEPT = NoteKind("torch counted a higher peak, of {size:bytes}, in steps that the history no longer holds.")
SPLIT_BY_ASSUMPTION = NoteKind("Older memory is split assuming {assumption}. Give the config to be sure.")
NO_STACKS = NoteKind("The history has no stacks: phases and categories are inferred from lifetimes and sizes alone.")
NO_FORWARD = NoteKind("No forward pass was found in the capture.")
MISSING_EVENTS = NoteKind(
    "Memory events are missing. Totals are the allocator's own, and the categories are approximate."
)
OLDER_NOT_COUNTED = NoteKind(
    "Memory that was allocated before the capture and never freed is not in it, and is not counted."
)
ONLY_FUNCTION_LINES = NoteKind(
    "A trace gives the lines where functions start. Give the log too for the failing line and the free memory."
)
NO_LINES = NoteKind(
    "The trace has no stacks (with_stack=True). Give the log too for the failing line and the free memory."
)
GRAPH_COUNTS_EVERYTHING = NoteKind("DeepCompile's figures include memory outside PyTorch, and other processes'.")
OLDER_THAN_THE_GRAPH = NoteKind("before_capture is what else the process held, such as an optimizer's state.")
WEIGHTS_BEFORE_THE_GRAPH = NoteKind(
    "before_capture is all that was held before the first node: weights, inputs and any optimizer's state."
)
GRADIENTS_OF_A_GRAPH = NoteKind("In a backward graph, activation_gradient includes the weights' unreduced gradients.")
OUTSIDE_THE_GRAPH = NoteKind("Another {size:bytes} was in use outside PyTorch.")
SPILLED = NoteKind("PyTorch had allocated more than the GPU holds: the driver probably spilled into host memory.")
FAILURE_NOT_CAPTURED = NoteKind(
    "The log's out-of-memory error is not in the capture, which ended before it or is of another run."
)
MESSAGE_UNUSED = NoteKind("The log's out-of-memory message does not match the capture's failure, and was not used.")
PEAK_FROM_LOG = NoteKind("The peak is the log's highest reading. Record a snapshot to see what it is made of.")
