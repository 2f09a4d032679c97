"""Figures as PNG and PDF. Each takes about a second of pure Python, so processes share them.

A worker imports this module, and starts quickly as long as that brings in no torch or seaborn.
"""

import pickle
from collections.abc import Sequence
from functools import partial
from io import BytesIO
from typing import Any

from matplotlib.figure import Figure
from matplotlib.style import context as style_context

from ..processes import mapped
from .glyphs import make_legible

_DPI = {"png": 150, "pdf": 300}
_NOTEBOOK_DPI = 90
# A worker takes as long to start as a figure takes to save, and holds about 150 MB.
_MIN_FIGURES_A_WORKER, _MAX_WORKERS = 2, 4


class NotebookFigure(Figure):
    """A notebook shows it without any set-up of pyplot."""

    style: dict[Any, Any]

    def _repr_png_(self) -> bytes:
        with style_context(self.style, after_reset=True):
            make_legible(self)
            return _drawn(self, "png", _NOTEBOOK_DPI)


def as_files(
    figures: Sequence[Figure], style: dict[Any, Any], cores: int
) -> list[dict[str, bytes]]:
    """Each figure's files, by suffix. Saving needs the `style` too, as ticks are made late."""
    workers = min(cores, _MAX_WORKERS, len(figures) // _MIN_FIGURES_A_WORKER)
    # Saving changes a figure, so it is always a copy that is saved.
    copies = [pickle.dumps(figure) for figure in figures]
    return list(mapped(partial(_files, style=style), copies, workers))


def _files(pickled: bytes, style: dict[Any, Any]) -> dict[str, bytes]:
    figure: Figure = pickle.loads(pickled)
    figure.set_dpi(_DPI["png"])
    with style_context(style, after_reset=True):
        make_legible(figure)
        # To place a label, even an empty one, every drawing would measure all the ticks again.
        for axis in (axis for ax in figure.axes for axis in (ax.xaxis, ax.yaxis)):
            if not axis.get_label_text():
                axis.set_label_coords(0.5, 0.5)
        # Left to `savefig`, each file would cost a layout and an extra drawing.
        if layout := figure.get_layout_engine():
            layout.execute(figure)
        figure.set_layout_engine(None)
        files = {suffix: _drawn(figure, suffix, dpi) for suffix, dpi in _DPI.items()}
    figure.clear()  # Frees its renderer.
    return files


def _drawn(figure: Figure, suffix: str, dpi: int) -> bytes:
    figure.savefig(file := BytesIO(), format=suffix, dpi=dpi)
    return file.getvalue()
