"""One reading of a prompt: its delimiters, examples and query."""

from dataclasses import dataclass
from itertools import chain

from .delimiters import DEFAULTS

_INLINE_DELIMITERS = frozenset({*DEFAULTS, "+", "*", "."} - {"\n", "\t"})


@dataclass(frozen=True)
class Span:
    """Text that the language model scores on its own."""

    text: str
    ends: bool
    """Whether `<end>` is scored too. Equation 4 leaves it off the query."""


@dataclass(frozen=True)
class Parse:
    lsep: str
    esep: str
    examples: tuple[tuple[str, str | None], ...]
    """Only the literal objective has examples with no label."""
    query: str | None
    instruction: str | None = None
    is_open: bool = False
    """Whether the prompt ends in the label delimiter, as in equation 1."""
    aside: str = ""
    """What stands between the examples and the query."""
    is_in_a_sentence: bool = False
    """Whether a phrase leads up to each label, as in `It was great.`"""
    way: int = 0
    """Tells apart readings that cut at different places of the same delimiters."""

    @property
    def inputs(self) -> list[str]:
        """Those of the examples, without the query."""
        return [x for x, _ in self.examples]

    @property
    def all_inputs(self) -> list[str]:
        return [*self.inputs, self.query] if self.query else self.inputs

    @property
    def labels(self) -> list[str]:
        """A missing label is empty."""
        return [y or "" for _, y in self.examples]

    @property
    def spans(self) -> tuple[Span, ...]:
        closed = [self.instruction, *chain(*self.examples), self.aside or None]
        query = [] if self.query is None else [Span(self.query, ends=False)]
        return (*(Span(text, ends=True) for text in closed if text is not None), *query)

    @property
    def size(self) -> int:
        """How often the label delimiter cuts."""
        return len(self.examples) + self.is_open

    @property
    def straddles(self) -> bool:
        """Whether fields run over the ends of lines, though a mere sign or word ends examples."""
        fields = (*self.inputs, *self.labels)
        return self.esep in _INLINE_DELIMITERS and any("\n" in field for field in fields)

    @property
    def varies(self) -> bool:
        """Whether most inputs differ. If not, they are the names of fields."""
        return len({*self.all_inputs}) > max(1, len(self.all_inputs) / 2)

    @property
    def ends_at_a_known_label(self) -> bool:
        """Such an ending recurs, and so passes for a label delimiter."""
        return not self.query and self.labels[-1] in self.labels[:-1]


def shortened(text: str, width: int = 50) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."
