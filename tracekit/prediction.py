"""The library's view of a prediction."""

from __future__ import annotations

from typing import Any

from tracekit.report import of_whatif, terminal
from tracekit.units import format_bytes
from tracekit.whatif.outlook import Outlook


class Prediction:
    """What `Analysis.whatif` expects of the job after a change. `print()` it for the command's report."""

    def __init__(self, outlook: Outlook) -> None:
        self._outlook = outlook

    @property
    def peak_bytes(self) -> int:
        """The most that the fullest GPU would have allocated."""
        return self._outlook.after.peak

    @property
    def fits(self) -> bool | None:
        """None if the GPU's size is unknown, or lies within the prediction's range."""
        return self._outlook.after.fits

    def to_dict(self) -> dict[str, Any]:
        """The object that `tracekit whatif --json` prints."""
        return of_whatif.document(self._outlook)

    def __str__(self) -> str:
        return terminal.render(of_whatif.blocks(self._outlook))

    def _repr_html_(self) -> str:
        from tracekit.report import html

        return html.for_notebook(of_whatif.blocks(self._outlook))

    def __repr__(self) -> str:
        return f"<Prediction {format_bytes(self.peak_bytes)}, fits={self.fits}>"
