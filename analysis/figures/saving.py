"""Figures as PNG and PDF. Each takes about a second of pure Python, so processes share them.

A worker imports this module, and starts quickly as long as that brings in no torch or seaborn.
"""

import pickle
from collections.abc import Callable, Sequence
from functools import partial
from io import BytesIO
from typing import Any
from unittest.mock import patch

from fontTools.subset import Options
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.style import context as style_context

from .. import forks
from ..processes import mapped
from .glyphs import make_legible
from .ticks import stamp_labels

Drawing = Figure | Callable[[], Figure]
"""A figure, or the call that makes it. That may be left to a fork, so it must run no model."""

_NOTEBOOK_DPI, _SCREEN_DPI, _PRINT_DPI = 90, 150, 300
_LAYOUT_TABLES = ("GSUB", "GPOS", "GDEF", "MATH", "kern")
"""A PDF places each glyph itself, so its fonts need none of these. To cut them down to the glyphs
in use is slow, and Matplotlib has no setting to leave them out."""
# A worker takes as long to start as a figure takes to save, and holds about 150 MB.
_MIN_FIGURES_A_WORKER, _MAX_WORKERS = 2, 4


class NotebookFigure(Figure):
    """A notebook shows it without any set-up of pyplot."""

    style: dict[Any, Any]

    def _repr_png_(self) -> bytes:
        with style_context(self.style, after_reset=True):
            make_legible(self)
            return _drawn(self, "png", _NOTEBOOK_DPI)


def as_figure(drawing: Drawing) -> Figure:
    return drawing if isinstance(drawing, Figure) else drawing()


def as_files(
    drawings: Sequence[Drawing], style: dict[Any, Any], cores: int
) -> list[dict[str, bytes]]:
    """Each figure's files, by suffix. Saving needs the `style` too, as ticks are made late."""
    workers = min(cores, _MAX_WORKERS, len(drawings) // _MIN_FIGURES_A_WORKER)
    if forks.are_allowed():
        return forks.shared([partial(_files, drawing, style) for drawing in drawings], workers)
    return list(mapped(partial(_files, style=style), [*map(as_figure, drawings)], workers))


def _files(drawing: Drawing, style: dict[Any, Any]) -> dict[str, bytes]:
    # Saving changes a figure, so one that others may hold is copied.
    figure = pickle.loads(pickle.dumps(drawing)) if isinstance(drawing, Figure) else drawing()
    figure.set_dpi(_SCREEN_DPI)
    FigureCanvasAgg(figure)  # The layout and the PNG then share their measures of text.
    with style_context(style, after_reset=True):
        for axis in (axis for ax in figure.axes for axis in (ax.xaxis, ax.yaxis)):
            stamp_labels(axis)
            # To place a label, even an empty one, every drawing would measure all the ticks again.
            if not axis.get_label_text():
                axis.set_label_coords(0.5, 0.5)
        make_legible(figure)
        # Left to `savefig`, each file would cost a layout and an extra drawing.
        if layout := figure.get_layout_engine():
            layout.execute(figure)
        figure.set_layout_engine(None)
        dpis = {"png": _SCREEN_DPI, "pdf": _PRINT_DPI if _has_fine_pixels(figure) else _SCREEN_DPI}
        return {suffix: _drawn(figure, suffix, dpi) for suffix, dpi in dpis.items()}


def _has_fine_pixels(figure: Figure) -> bool:
    """In a PDF, a colour bar is pixels too. It needs few, and each costs a whole page of them."""
    plots = (ax for ax in figure.axes if ax.get_label() != "<colorbar>")
    return any(ax.images or any(own.get_rasterized() for own in ax.get_children()) for ax in plots)


def _drawn(figure: Figure, suffix: str, dpi: int) -> bytes:
    dropped = [*Options().drop_tables, *_LAYOUT_TABLES]
    with patch.object(Options, "_drop_tables_default", dropped, create=True):
        figure.savefig(file := BytesIO(), format=suffix, dpi=dpi)
    return file.getvalue()
