"""One colour for each name, the same in every plot and page.

Most come from the schemes of Okabe and Ito and of Paul Tol. They differ in lightness as well as hue,
so that they stay apart for colour-blind readers.
"""

from __future__ import annotations

from zlib import crc32

from tracekit import categories as cat
from tracekit import steps as s

CATEGORIES = {
    cat.PARAMETER: "#332288",
    cat.PARAMETER_GATHERED: "#88ccee",
    cat.MASTER_WEIGHT: "#3a7fe0",
    cat.OPTIMIZER_STATE: "#44aa99",
    cat.GRADIENT: "#117733",
    cat.COMM_BUFFER: "#dd6650",
    cat.ACTIVATION: "#f0a202",
    cat.ACTIVATION_GRADIENT: "#882255",
    cat.TEMPORARY: "#f5ec7a",
    cat.INPUT: "#aa4499",
    cat.WORKSPACE: "#b9b070",
    cat.USER: "#5c2e00",
    cat.BEFORE_CAPTURE: "#d0d0d0",
    cat.UNKNOWN: "#2b2b2b",
}
_OWN_CATEGORIES = ("#ee99aa", "#99ddbb", "#bbaaff", "#ee7733", "#005f73", "#aacc33", "#ffccaa", "#7755cc")
# Quiet, so that they are not taken for categories.
PHASES = {s.SETUP: "#f0f0f0", s.FORWARD: "#cfdcec", s.BACKWARD: "#8ea3bf", s.OPTIMIZER: "#46566e", s.BETWEEN: "#ffffff"}
INK = "#1c2128"
MUTED = "#6a737d"
IDLE = "#f2f2f2"
ALARM = "#c1121f"
WORSE = "#d55e00"
BETTER = "#0072b2"


def colour_of(category: str) -> str:
    return CATEGORIES.get(category) or _OWN_CATEGORIES[crc32(category.encode()) % len(_OWN_CATEGORIES)]
