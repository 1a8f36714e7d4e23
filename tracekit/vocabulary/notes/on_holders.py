"""What a verdict says where the recorder asked the live process."""

from tracekit.vocabulary.notes.note import NoteKind

# Each of these completes "Out of memory in ...:".
GARBAGE = NoteKind("{size:bytes} is garbage, which a reference cycle keeps until Python collects it")
CAUGHT_ERROR = NoteKind("a caught error in {name} keeps {size:bytes} of the variables of the calls that it ended")
KEEPS_GRAPHS = NoteKind("{name} keeps every pass's graph alive")
KEEPS_VIEWS = NoteKind("{name} keeps views, and each keeps the whole tensor that it is a slice of")
KEEPS_MODELS = NoteKind("{name} keeps earlier models on the GPU")
KEEPS_TENSORS = NoteKind("{name} keeps more and more tensors on the GPU")
FORGOTTEN = NoteKind("{size:bytes} is held only by {names:list}, which the running code does not read again")
UNTRAINED = NoteKind("{size:bytes} serves the gradients of weights in {name} that no optimizer steps")
OUTSIZED = NoteKind("this batch is {ratio:.1f}x the size of the largest before it")
IDLE_CHECKPOINTING = NoteKind("checkpointing is switched on, but does nothing while {name} is in eval mode")
DOUBLES = NoteKind("{size:bytes} is in 64-bit floats, which take twice the usual room")
ONE_REQUEST = NoteKind("one statement asks for {size:bytes}<, as {tensor}>")
ONE_WEIGHT = NoteKind("one weight, {name}, is {tensor} and takes {size:bytes}")
RESIDENT = NoteKind("your own tensors keep {size:bytes} on the GPU throughout, the largest part in {name}")

# These are evidence.
CYCLE = NoteKind("no variable leads to it<, and it refers to itself through {cycle}>")
ALSO_KEPT = NoteKind("{also} refers to most of the same tensors, and must let go too")
NO_BACKWARD = NoteKind("autograd has saved {size:bytes}< below {line}>, and no running call goes on to backward")
COPIES_OF_A_WEIGHT = NoteKind("its gradient is as large again, and so is each of the optimizer's tensors for it")
BROADCAST = NoteKind("{one} is {one_shape} and {other} {other_shape}, so they broadcast to every pair")
CALLED_WITH = NoteKind("the model was called with {inputs}")
COLLECTING_FREES = NoteKind("garbage is in a reference cycle that no variable leads to, and gc.collect() frees it")
LAST_ERROR_HOLDS = NoteKind(
    "the last error keeps the variables of the calls that it ended; to let go of them, run a cell that divides by "
    "zero, and then gc.collect()"
)
STOPPED_EARLY = NoteKind(
    "the recorder stopped its search for holders at its limit on {limit}, after {count:plural object}, so some memory "
    "may have no holder, or not its best one",
    bears_on_a_diff=False,
)

# This will not help.
CYCLES_OUTLIVE_DEL = NoteKind("del or empty_cache() alone (the objects still refer to each other)")
