"""The parts that a step's time is divided into."""

COMPUTE = "compute"
COMMUNICATION = "communication"
TO_DEVICE = "host_to_device"
TO_HOST = "device_to_host"
CPU_OPTIMIZER = "cpu_optimizer"
ALLOCATOR = "allocator"
DATA_LOADING = "data_loading"
OTHER = "other"
# Time in which several of these are under way goes to the first.
PARTS = (COMPUTE, COMMUNICATION, TO_DEVICE, TO_HOST, CPU_OPTIMIZER, ALLOCATOR, DATA_LOADING, OTHER)

# These are the causes that `other` is divided into. In a trace, the GPU is idle for all of it.
LAUNCH = "launch"  # The GPU has run out of work while the host is still launching more.
SYNC = "sync"  # The host waited for a result, as with .item(), and so left the GPU's queue empty.
DISK = "disk"
CPU_OPERATOR = "cpu_operator"  # The host computes on tensors of its own.
UNEXPLAINED = "unexplained"
UNDIVIDED = "undivided"  # A log timed it, and cannot tell the GPU's work from its idle time.
CAUSES = (LAUNCH, SYNC, DISK, CPU_OPERATOR, UNEXPLAINED, UNDIVIDED)

# Screens, plots and pages use these words. The JSON and the tables keep the names.
_WORDS = {
    COMPUTE: "GPU compute",
    TO_DEVICE: "copies to the GPU",
    TO_HOST: "copies to the host",
    CPU_OPTIMIZER: "optimizer on the CPU",
    ALLOCATOR: "allocator calls",
    DATA_LOADING: "data loading",
    OTHER: "GPU idle",
    LAUNCH: "launching kernels",
    SYNC: "reading results back",
    DISK: "the disk",
    CPU_OPERATOR: "operators on the CPU",
    UNDIVIDED: "not divided",
}


def in_words(part: str) -> str:
    """Returns a part of a step, or a cause of idle time, in words."""
    return _WORDS.get(part, part)
