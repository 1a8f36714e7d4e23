"""One colour for each name, the same in every plot and page.

Most come from the schemes of Okabe and Ito and of Paul Tol. They differ in lightness as well as hue,
so that they stay apart for colour-blind readers.
"""

from __future__ import annotations

from zlib import crc32

from tracekit.vocabulary import categories, phases, step_parts
from tracekit.vocabulary.activities import Activity

CATEGORIES = {
    categories.PARAMETER: "#332288",
    categories.PARAMETER_GATHERED: "#88ccee",
    categories.MASTER_WEIGHT: "#3a7fe0",
    categories.OPTIMIZER_STATE: "#44aa99",
    categories.GRADIENT: "#117733",
    categories.COMM_BUFFER: "#dd6650",
    categories.ACTIVATION: "#f0a202",
    categories.ACTIVATION_GRADIENT: "#882255",
    categories.TEMPORARY: "#f5ec7a",
    categories.INPUT: "#aa4499",
    categories.KV_CACHE: "#e47290",
    categories.CHECKPOINT: "#9078c0",
    categories.WORKSPACE: "#b9b070",
    categories.USER: "#114274",
    categories.BEFORE_CAPTURE: "#d0d0d0",
    categories.UNKNOWN: "#2b2b2b",
}
# On the page's dark theme these would vanish, or glare, and so get another lightness.
ON_DARK = {
    categories.PARAMETER: "#6654d9",
    categories.GRADIENT: "#1f9148",
    categories.ACTIVATION_GRADIENT: "#b03572",
    categories.USER: "#0a61b8",
    categories.BEFORE_CAPTURE: "#48545a",
    categories.UNKNOWN: "#c9c9c9",
    phases.SETUP: "#272e37",
    phases.FORWARD: "#2c3f57",
    phases.BACKWARD: "#415c82",
    phases.OPTIMIZER: "#66799a",
    phases.BETWEEN: "#14181e",
    Activity.TRAINING.value: "#303946",
    Activity.EVALUATION.value: "#1f5c40",
    Activity.GENERATION.value: "#6b2f4a",
    Activity.SAVING.value: "#6b4e16",
    Activity.LOADING.value: "#4a3a78",
}
_USER_CATEGORY_COLOURS = ("#ee99aa", "#99ddbb", "#bbaaff", "#ee7733", "#005f73", "#aacc33", "#ffccaa", "#7755cc")
# The phases' colours are muted, so that they are not taken for categories.
PHASES = {
    phases.SETUP: "#f0f0f0",
    phases.FORWARD: "#cfdcec",
    phases.BACKWARD: "#8ea3bf",
    phases.OPTIMIZER: "#46566e",
    phases.BETWEEN: "#ffffff",
}
# Training is muted too, so that whatever interrupts it stands out.
ACTIVITIES = {
    Activity.SETUP: "#f0f0f0",
    Activity.TRAINING: "#dde3ea",
    Activity.EVALUATION: "#b5e3c9",
    Activity.GENERATION: "#f6c9dc",
    Activity.SAVING: "#fbdca3",
    Activity.LOADING: "#d5c8f2",
}
# These show on white and on the dark theme. The GPU's own work is green, and the causes of its idle time are warm.
STEP_PARTS = {
    step_parts.COMPUTE: "#2e9e6b",
    step_parts.COMMUNICATION: "#7c9fd4",
    step_parts.TO_DEVICE: "#8662d0",
    step_parts.TO_HOST: "#c9a6ec",
    step_parts.CPU_OPTIMIZER: "#c2477f",
    step_parts.ALLOCATOR: "#17a2b8",
    step_parts.DATA_LOADING: "#e8702a",
    step_parts.OTHER: "#d8b24a",
    step_parts.LAUNCH: "#ecc55c",
    step_parts.SYNC: "#d6455d",
    step_parts.DISK: "#94591c",
    step_parts.CPU_OPERATOR: "#ee99aa",
    step_parts.UNEXPLAINED: "#9aa3ad",
    # A DeepSpeed log has these timers instead.
    "fwd": "#7c9fd4",
    "bwd": "#3a6fb8",
    "step": "#c2477f",
}
INK = "#1c2128"
MUTED = "#6a737d"
IDLE = "#f2f2f2"
ALARM = "#c1121f"
WORSE = "#d55e00"
BETTER = "#0072b2"


def colour_of(category: str) -> str:
    """Returns a built-in category's colour. A user's category gets one of eight more, chosen by its name."""
    return CATEGORIES.get(category) or _USER_CATEGORY_COLOURS[crc32(category.encode()) % len(_USER_CATEGORY_COLOURS)]


def colour_of_part(part: str) -> str:
    return STEP_PARTS.get(part, MUTED)


def themed(name: str, colour: str) -> str:
    """Returns the colour of a category, a phase or an activity in CSS, so that the dark theme can override it."""
    return f"var(--{name}, {colour})" if name in ON_DARK else colour


def themed_colour_of(category: str) -> str:
    return themed(category, colour_of(category))


# These tell the curves of a whole run apart. Each has enough contrast on white and on the dark theme.
CURVE_COLOURS = ("#2f7ed8", "#d9730d", "#2e9e6b", "#b05cc6", "#d6455d", "#17a2b8", "#a08a1f", "#7d8590")
