"""Users' names in any script: in an installed font that has their characters, or else spelt out."""

from functools import cache, partial

from matplotlib import font_manager, rcParams
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import FixedFormatter, Formatter, FuncFormatter

from .ticks import Named

_REGULAR = (400, "normal", "normal")


def make_legible(figure: Figure) -> None:
    for axis in (axis for ax in figure.axes for axis in (ax.xaxis, ax.yaxis)):
        formatter = axis.get_major_formatter()  # It writes the ticks anew at each drawing.
        if isinstance(formatter, FixedFormatter | FuncFormatter | Named):
            axis.get_majorticklabels()  # Makes them, so that they get their fonts below.
            axis.set_major_formatter(partial(_tick, formatter))
    for text in figure.findobj(Text):
        if not (words := text.get_text()).isascii():
            found = (_family(character) for character in words if not character.isascii())
            families = [*text.get_fontfamily(), *filter(None, found)]
            text.set(text=_spelt(words), fontfamily=list(dict.fromkeys(families)))


def _tick(formatter: Formatter, value: float, place: int) -> str:
    return _spelt(formatter(value, place))


def _spelt(words: str) -> str:
    return "".join(c if c.isascii() or _family(c) else ascii(c)[1:-1] for c in words)


@cache
def _family(character: str) -> str | None:
    """Our own font comes first. The last resort draws boxes, and TeX's fonts map other glyphs.

    Matplotlib logs a complaint at each use of a family with no regular face.
    """
    fonts = font_manager.fontManager.ttflist
    regular = (font.name for font in fonts if (font.weight, font.style, font.stretch) == _REGULAR)
    names = {name for name in regular if not name.startswith(("Last", "cm"))}
    for name in [*rcParams["font.family"], *sorted(names)]:
        path = font_manager.findfont(font_manager.FontProperties(family=[name]))
        if font_manager.get_font(path).get_char_index(ord(character)):
            return str(name)
    return None
