"""What is said of a failure that only a log shows, and of the log itself."""

from tracekit.vocabulary.notes.note import NoteKind

# Each of these completes "Out of memory in ...:".
ABSURD_REQUEST = NoteKind("a request for more than 1 EB, which is a corrupt size and not a full GPU")
OUTSIDE_ALLOCATOR = NoteKind("{library} found no room outside PyTorch's allocator")
REJECTED_UNDER_CAP = NoteKind("the request would have passed the cap that per_process_memory_fraction sets")
BUFFER_TOO_LARGE = NoteKind("one tensor is larger than any buffer that MPS can make")
PINNED_MEMORY = NoteKind("pinning host memory failed, which is no sign of a full GPU")
SHARED_MEMORY = NoteKind("the host's shared memory, /dev/shm, is full")
BUS_ERROR = NoteKind("probably the host's shared memory, /dev/shm, is full: a process died of a bus error")
PAGING_FILE = NoteKind("the host's RAM and Windows' paging file are used up")
VLLM_CACHE = NoteKind("vLLM has too little left for its KV cache")
VLLM_START = NoteKind("vLLM asks for more of the GPU than is free")
VLLM_WAKE = NoteKind("vLLM could not map its memory, since something else holds the GPU")
UNIFIED_MEMORY = NoteKind("MPS's limit on unified memory is reached")
ALL_RANKS_LOAD_HERE = NoteKind("probably every rank is loading the checkpoint onto this one GPU")

# These are evidence.
CACHE_IN_TOKENS = NoteKind("one request of the longest length needs {needed} tokens<, and the cache holds {held}>")
FREE_AT_THE_START = NoteKind("it wants {wanted} GiB, and {free} GiB is free")
SIZE_OF_LOGITS = NoteKind("the request is the size of the logits: {shape} in {bits} bits")
SIZE_OF_SCORES = NoteKind("the request is the size of the attention matrix: {shape} in {bits} bits")
TOKENS_IF_LOGITS = NoteKind("at a vocabulary of {vocabulary:,}, the request is {tokens:,} tokens' logits in 32 bits")
MATH_KERNEL = NoteKind("scaled_dot_product_attention seems to use its math kernel, which builds the attention matrix")
SIZE_OF_A_BUCKET = NoteKind("the request is the size of reduce_bucket_size, {elements:elements} elements")
MAKING_A_BUCKET = NoteKind("the line that failed makes DeepSpeed's reduction bucket")
BEFORE_ANY_BATCH = NoteKind("it failed while the model's state was being made, before any batch")
MAKING_OPTIMIZER_STATE = NoteKind("the optimizer was making its state, such as Adam's moments, for the first step")
IN_THE_OPTIMIZER = NoteKind("backward has freed the activations by then, so what is held is the model's state")
STATE_BY_THE_CONFIG = NoteKind("by the config and the parameter count, the model's state alone needs {size:bytes}")
LARGE_ACTIVATION = NoteKind("this one tensor is {share:.0%} of the memory, and a pass makes many like it")
STEPS_BEFORE = NoteKind("the log shows {count:plural step} before it: a longer batch came, or something is piling up")

# These are notes.
SEVERAL_RUNS = NoteKind(
    "{name} holds {count:,} runs, and run {chosen} was read. {outlines}. Name another as {name}/run{other}, to "
    "analyse it or to diff two."
)
ONE_RUN_OF_SEVERAL = NoteKind("{name} holds {count:,} runs. To judge the last alone, name {name}/run{count}.")
WENT_ON_AFTER_ERROR = NoteKind(
    "{name} has an error that may have ended a process, and training after it. `tracekit record` would tell."
)
SETUP_READINGS_ONLY = NoteKind(
    "The log's memory readings all come from set-up, so its peak is only the least that training can have needed."
)
SETUP_WENT_HIGHER = NoteKind("Set-up reached {size:bytes}, which is more than any reading from training.")
PEAK_OF_SETUP = NoteKind("{side} has readings from set-up only, so the peaks are not compared.")
LAUNCHERS_KILL = NoteKind("A process was also killed by signal 9. That followed the failure, and is not its cause.")
CONFIG_FILE_MISSING = NoteKind("{name} takes DeepSpeed's settings from {file}. Give that file too.")
LAUNCH_CONFIGS_DIFFER = NoteKind("The accelerate configs {names:list} differ, and none was used. Name the job's too.")
