"""The parts that a step's time is divided into."""

COMPUTE = "compute"
COMMUNICATION = "communication"
TO_DEVICE = "host_to_device"
TO_HOST = "device_to_host"
CPU_OPTIMIZER = "cpu_optimizer"
ALLOCATOR = "allocator"
DATA_LOADING = "data_loading"
OTHER = "other"
# An instant goes to the first of these that has a claim on it.
PARTS = (COMPUTE, COMMUNICATION, TO_DEVICE, TO_HOST, CPU_OPTIMIZER, ALLOCATOR, DATA_LOADING, OTHER)

# What `other` is made of. In a trace, the GPU is idle for all of it.
LAUNCH = "launch"  # It has run dry while the host is issuing work.
SYNC = "sync"  # A blocking read has left a gap.
DISK = "disk"
CPU_OPERATOR = "cpu_operator"  # The host computes on tensors of its own.
UNEXPLAINED = "unexplained"
UNDIVIDED = "undivided"  # A log timed it, and cannot tell the GPU's work from its idle time.
CAUSES = (LAUNCH, SYNC, DISK, CPU_OPERATOR, UNEXPLAINED, UNDIVIDED)
