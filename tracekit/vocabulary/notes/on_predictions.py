"""Notes on what a prediction assumes and leaves out."""

from tracekit.vocabulary.notes.note import NoteKind

NO_CONFIG = NoteKind("No DeepSpeed config was given. The present settings are inferred from the capture.")
UNKNOWN_CAP = NoteKind("The memory cap is not in the input, so the room given is the least. The log has it.")
ROOM_IS_THE_CAP = NoteKind(
    "The room is the cap that set_per_process_memory_fraction sets. Name the GPU to predict the job without it."
)
CAP_LEFT_OUT = NoteKind(
    "The job ran under a memory cap of {cap:bytes}. This takes it to be lifted: see set_per_process_memory_fraction."
)
SHARED_GPU = NoteKind(
    "Other processes held {size:bytes} of the GPU, and the least room leaves that to them. Name the GPU to predict"
    " the job alone on it."
)
ROOM_SET_ASIDE = NoteKind(
    "{least:bytes} to {most:bytes} of the GPU is set aside for the CUDA context and libraries such as NCCL, as in"
    " other jobs of this kind. A recording measures it."
)
EXTENDED = NoteKind("The capture stops at the failure. It was extended by {added}.")
RESERVED_NOT_PREDICTED = NoteKind("A trace has no streams or requested sizes, so reserved memory is not predicted.")
RESERVED_IS_ROUGH = NoteKind("The history does not begin with the job, so reserved memory is a rough estimate.")
ALLOCATOR_DEPARTS = NoteKind(
    "The allocator's model departs from this recording< at event {event:,}>: it reserves {modelled:bytes} where "
    "the job reserved {recorded:bytes}."
)
LOSS_ASSUMED = NoteKind("The loss is taken to be a cross-entropy over 32-bit logits. A fused one needs less.")
PROCESS_ASSUMED = NoteKind(
    "The process itself is taken to hold 1.4 to 4 GiB of RAM, without its data and its loader's workers. A recording"
    " measures it."
)
HOST_OF_ALL_RANKS = NoteKind("The number of ranks is unknown, so the offloaded memory is that of all ranks together.")
RANKS_ON_A_MACHINE = NoteKind("A machine is taken to run {ranks} of the ranks.")
LOADS_WHOLE_MODEL = NoteKind(
    "Below stage 3 each rank builds the whole model. If it does so in RAM, that takes {size:bytes} more for a while."
)
NO_HOST_RAM = NoteKind("The machine's RAM is not in the input. Give it to learn whether the host has room.")
NEEDS_A_DISK = NoteKind(
    "NVMe offload needs {size:bytes} for each rank under an nvme_path, and libaio. Neither is checked."
)
NO_TRACE = NoteKind("Step time is not predicted, because the input has no trace of a whole step.")
NO_TRACED_STEP = NoteKind(
    "Step time is not predicted, because the trace lacks a backward pass, an optimizer step or its kernels' launches."
)
RATES_STATED = NoteKind("The trace does not measure {names:list}, so stated rates are used, and the range is wide.")
HOST_DECIDES = NoteKind(
    "The GPU would wait for the host to issue its work. A trace shows the host's speed only roughly, since the"
    " profiler slows it."
)
OTHER_GPU = NoteKind("Step time is for the GPU that was traced<, an {model}>.")
WIDTH_ASSUMED = NoteKind("The weights are taken to be 16-bit: the input does not show their type.")
OPTIMIZER_ASSUMED = NoteKind(
    "The capture does not show the optimizer's state. It is taken to be {copies:g}x the weights that are stepped"
    "<, as is usual for {name}>."
)
NOT_PROVEN = NoteKind("Whether it fits depends on what the input does not show: {gaps:list}.")
STILL_GROWING = NoteKind("Memory grows with each pass in this capture, and will go on growing past this prediction.")
ALREADY_SET = NoteKind("{key} has that value already.")
VALUE_INFERRED = NoteKind(
    "The present {key}, {value}, is inferred from the sizes of blocks.< If it is wrong, give a multiple: "
    "{scalable}=2x.>"
)
FAILED_ELSEWHERE = NoteKind("The failure was on {failed}, which has no capture. This is {device}, which ran on.")
FULLEST_DEVICE = NoteKind("The prediction is for the fullest device, {device}.")
NO_CAPACITY = NoteKind("The GPU's size is not in the input. Give its capacity to learn whether the job fits.")
PREDICTOR_FAILED = NoteKind(
    "The fixes have no figures, because tracekit's predictor failed on this capture ({error}). Please report "
    "that, with the output of -v."
)
SIZE_ON_THE_BOX = NoteKind(
    "The least room is for a card sold as {size} GB, which may have only {usable:bytes}. Name the GPU to narrow that."
)
