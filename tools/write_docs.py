"""Writes docs/findings/ from the rules, and the README's picture from a real capture."""

from __future__ import annotations

from pathlib import Path

from matplotlib.figure import Figure

import tracekit
from tracekit.report.catalogue import manual

ROOT = Path(__file__).parent.parent


def write_findings(folder: Path) -> None:
    for page in folder.glob("*.md"):
        page.unlink()
    for name, text in manual().items():
        (folder / name).write_text(text, encoding="utf-8")


def write_picture(path: Path) -> None:
    figure = Figure((10, 4.4), dpi=100, layout="constrained")
    ax = tracekit.analyze(ROOT / "fixtures/zero3-ds009").plot_timeline(figure.subplots())
    ax.set_title("Set-up and three training steps under DeepSpeed ZeRO-3", loc="left", fontsize=11)
    figure.savefig(path, metadata={"Software": None})


if __name__ == "__main__":
    write_findings(ROOT / "docs/findings")
    write_picture(ROOT / "docs/images/timeline.png")
