"""Labels for a map's rows or columns. It is unpickled by workers, so imports nothing heavy."""

from collections.abc import Sequence
from math import ceil

from matplotlib.axis import Axis
from matplotlib.ticker import Formatter, Locator

_LINE_HEIGHT = 1.15


def label_cells(axis: Axis, names: Sequence[str], size: float) -> None:
    """Label as many cells as have room at `size` points, once the figure has been laid out."""
    axis.set_major_locator(_Spaced(len(names), size))
    axis.set_major_formatter(Named(names))
    axis.set_tick_params(labelsize=size, pad=1.5, labelrotation=90 * (axis is axis.axes.xaxis))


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
