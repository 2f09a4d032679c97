"""Labels for a map's rows or columns. It is unpickled by workers, so imports nothing heavy."""

import re
from collections.abc import Sequence
from functools import cache
from math import ceil

from matplotlib.artist import Artist
from matplotlib.axis import Axis
from matplotlib.backend_bases import RendererBase
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from matplotlib.ticker import Formatter, Locator

_LINE_HEIGHT = 1.15


def label_cells(axis: Axis, names: Sequence[str], size: float) -> None:
    """Label as many cells as have room at `size` points, once the figure has been laid out."""
    axis.set_major_locator(_Spaced(len(names), size))
    axis.set_major_formatter(Named(names))
    axis.set_tick_params(labelsize=size, pad=1.5, labelrotation=90 * (axis is axis.axes.xaxis))


def stamp_labels(axis: Axis) -> None:
    """For a figure that will only be saved: the same look, from one tick.

    A tick is slow to make, and is measured eight times. Only the widest label bears on the layout.
    """
    places, names = axis.get_major_locator(), axis.get_major_formatter()
    # Other characters may need a font of their own, or start a line.
    if isinstance(names, Named) and re.fullmatch("[ -~]+", "".join(names.names)):
        axis.set_major_locator(widest := _Widest(places, names))
        axis.axes.add_artist(_Stamps(widest)).set_in_layout(False)


class _Spaced(Locator):
    def __init__(self, cells: int, size: float) -> None:
        self.cells, self.size = cells, size

    def __call__(self) -> list[float]:
        assert isinstance(self.axis, Axis)
        ax = self.axis.axes
        pixels = ax.bbox.width if self.axis is ax.xaxis else ax.bbox.height
        step = ceil(self.cells * self.size * _LINE_HEIGHT / max(72 * pixels / ax.figure.dpi, 1))
        # Counted from the end, where the prediction is.
        return [cell + 0.5 for cell in range((self.cells - 1) % step, self.cells, step)]


class Named(Formatter):
    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)

    def __call__(self, x: float, pos: int | None = None) -> str:
        return self.names[int(x)] if 0 <= x < len(self.names) else ""


class _Widest(Locator):
    def __init__(self, places: Locator, names: Named) -> None:
        self.places, self.names = places, names

    def __call__(self) -> list[float]:
        return [max(self.places(), key=lambda place: _width(self.names(place)))]


class _Stamps(Artist):
    """Draws the widest label's tick at each of the other places."""

    def __init__(self, widest: _Widest) -> None:
        super().__init__()
        self.widest = widest

    def draw(self, renderer: RendererBase) -> None:
        axis = self.widest.axis
        assert isinstance(axis, Axis)
        (tick,), (own,) = axis.get_major_ticks(1), self.widest()
        for place in (place for place in self.widest.places() if place != own):
            tick.update_position(place)
            tick.label1.set_text(self.widest.names(place))
            tick.label1.draw(renderer)


@cache
def _width(name: str) -> float:
    return text_to_path.get_text_width_height_descent(name, FontProperties(), ismath=False)[0]
