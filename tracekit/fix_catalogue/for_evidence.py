"""What to record or look at next, where the input does not settle the matter."""

from tracekit.fix_catalogue import preconditions
from tracekit.fix_catalogue.fix import FixKind
from tracekit.vocabulary.edits import command, script, worded

_RECORD = command("tracekit record -o run --", "before the job's own command")

PROFILE_MEMORY = FixKind(
    "profile-memory",
    worded("have the profiler record memory", script("torch.profiler.profile(..., profile_memory=True)")),
)
RECORD_HISTORY = FixKind("record-history", worded("record the job from before its model is built", _RECORD))
RECORD_THE_FAILURE = FixKind(
    "record-the-failure",
    worded("record the job, to see which of your variables hold the memory at the failure", _RECORD),
    (preconditions.ON_CUDA_OR_ROCM,),
)
RECORD_FROM_THE_START = FixKind(
    "record-from-the-start", worded("to name all of it, record the job from its start", _RECORD)
)
RECORD_THE_PEAK = FixKind("record-the-peak", worded("to see what the peak is made of, record the job", _RECORD))
READ_IN_THE_LOOP = FixKind(
    "read-in-the-loop",
    worded(
        "log the memory in the training loop",
        script("from deepspeed.runtime.utils import see_memory_usage", "after each step"),
        script('see_memory_usage("end of step", force=True)', "after each step"),
    ),
    (preconditions.USES_DEEPSPEED,),
)
RECORD_SNAPSHOTS = FixKind("record-snapshots", worded("record both jobs from before their models are built", _RECORD))
RECORD_TRACES = FixKind("record-traces", "record a profiler trace of each run")
RECORD_MORE_STEPS = FixKind(
    "record-more-steps",
    worded(
        "record more steps of each run, on an otherwise idle machine",
        script("schedule(wait=2, warmup=1, active=10)", "as the profiler's schedule"),
    ),
)
RUN_LONGER = FixKind("run-longer", "let each job run for more steps, on an otherwise idle machine")
RECORD_WITHOUT_STACKS = FixKind(
    "record-without-stacks",
    worded(
        "record several steps of each run without stacks, which slow Python down",
        script("with_stack=False", "in the profiler's arguments"),
    ),
)
RECORD_ALIKE = FixKind(
    "record-alike", "record both runs alike: only B has with_stack=True, which itself slows the host"
)
PROFILE_LATER_STEPS = FixKind("profile-later-steps", "profile later steps, or keep shapes steady")
CHANGE_ONE_THING = FixKind("change-one-thing", "compare runs that differ in one setting")
COMPARE_THROUGHPUT = FixKind(
    "compare-throughput", "compare by samples per second: each step does more work<, unless {doubt}>"
)
GIVE_THE_LOG = FixKind("give-the-log", "give the job's log too: torch's message names a memory cap and other processes")
GIVE_ALL_TRACES = FixKind("give-all-traces", "analyse all ranks' traces, to rule out a straggler")
LOOK_IN_NVIDIA_SMI = FixKind(
    "look-in-nvidia-smi", "look in {monitor} for what holds the rest", (preconditions.NOT_ON_MPS,)
)
LOOK_AT_SITE = FixKind("look-at-site", "look at what is kept from {site}")
LOOK_AT_NODES = FixKind(
    "look-at-nodes",
    worded(
        "start with the nodes that add the most",
        command("tracekit export PROFILE --table operators -o nodes.csv", "to list them all"),
    ),
)
LOOK_AT_CHANGED_NODES = FixKind(
    "look-at-changed-nodes", "look at what changed in the code of those nodes, or in the shapes that reach them"
)
PROFILE_SAME_PASSES = FixKind("profile-same-passes", "profile both models with backward, or both without")
LOOK_AT_SETUP = FixKind(
    "look-at-setup", "look for what only this rank makes in set-up; snapshots of the ranks would name the line"
)
LOOK_FOR_OWN_MEMORY = FixKind(
    "look-for-own-memory", "look for work that only this rank does, such as evaluation, logging or saving"
)
LOOK_FOR_OWN_WORK = FixKind(
    "look-for-own-work", "look for work that only this rank does, such as logging, and for other load on its host"
)
LOOK_FOR_HOOKS = FixKind(
    "look-for-hooks",
    "look for new hooks, logging or .item() calls, or record both runs with with_stack=True to see the Python",
)
CONFIRM_THE_KILL = FixKind(
    "confirm-the-kill",
    worded("confirm that the kernel killed it", command("dmesg -T | grep -i 'killed process'", "on that machine")),
)
TRACE_BOTH_SPEEDS = FixKind(
    "trace-both-speeds",
    worded(
        "trace a slow step, and diff it against an early one",
        command("tracekit record --start-step {step} -o slow --", "before the job's own command"),
    ),
)
LOOK_AT_THE_MACHINE = FixKind(
    "look-at-the-machine",
    "look for what changed on the machines at that time: another job, a GPU that throttles (in {monitor}), a slow disk",
)
PLAN_THE_JOB = FixKind(
    "plan-the-job",
    worded("plan the job, to see all that it needs and what would fit", command("tracekit plan {inputs}")),
)
