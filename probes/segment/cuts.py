"""Where the labels may start. Each guess, the *cuts*, is a token's index for every example."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise, product

from .tokens import LETTER, MAX_SHARED, Tokens

Cuts = tuple[int, ...]
_MOST_TRIED = 24
"""Of the prompt's last names, or last lines."""
_END_OF_A_NAME = re.compile(r"(?<=[>：】])|(?<=[:\]=)*—–\-.?])\s| *\n")


def like_the_ending(tokens: Tokens) -> Iterator[Cuts]:
    """An open query ends with what comes before every label."""
    keys, end = tokens.keys, len(tokens.keys)
    for cuts in dict.fromkeys(_recurrences(tokens, end)):
        yield cuts
        # Fields may hold the same text, as in `12:30`, and so may all the columns of a table.
        yield (*(at for at in cuts[:-1] if tokens.text[tokens.stops[at]].isspace()), end)
        inline = (at for at in cuts if keys[at : at + 1] != "\n")
        rows = [list(own) for _, own in groupby(inline, lambda at: keys.rfind("\n", 0, at))]
        if not (len(rows) > 1 and len(rows[-1]) > len(rows[-2]) > 1):  # Else the last is whole.
            yield tuple(own[-1] for own in rows)
            yield tuple(own[: len(rows[-1])][-1] for own in rows)


def after_names(tokens: Tokens) -> Iterator[Cuts]:
    """With no open query, labels follow a name that recurs, such as `A:`."""
    keys, places = tokens.keys, range(2, len(tokens.keys))
    ends = (at for at in places if _END_OF_A_NAME.match(tokens.text, tokens.stops[at]))
    lasts = {tokens.exact[max(0, at - 4) : at]: at for at in ends if keys[at - 1] != "\n"}.values()
    for end in sorted(at for at in lasts if keys[at - 1] in keys[: at - 1])[-_MOST_TRIED:]:
        yield from _recurrences(tokens, end)


def after_lines(tokens: Tokens) -> Iterator[Cuts]:
    """With no delimiter, a label starts after as many lines as the query has, or is the last line.

    The lines are counted from one that recurs, by its first tokens or the blank lines above it.
    """
    starts, stops = zip(*(line.span() for line in re.finditer(".+", tokens.keys)), strict=True)
    blanks = [tokens.breaks_before(at) or 9 for at in starts]
    for query, size in product(range(len(starts))[-_MOST_TRIED:], range(5)):
        opening, more = tokens.keys[starts[query] :][:size], len(starts) - 1 - query
        alike = [n for n, start in enumerate(starts) if tokens.keys.startswith(opening, start)]
        for lines in (alike if size else [], [n for n in alike if blanks[n] >= blanks[query] > 1]):
            if len(lines) > 1 and lines[-1] == query:
                yield tuple(stops[n + more] for n in lines)
                sizes = {b - a for a, b in pairwise([*lines[len(lines) > 2 :], len(starts)])}
                has_a_label = len(sizes) == 1
                yield (*(stops[n - 2] for n in lines if n > 1), stops[-1 - has_a_label])


def _recurrences(tokens: Tokens, end: int) -> Iterator[Cuts]:
    """Where the tokens before `end` recur, for each number of them."""
    for keys in (tokens.exact, tokens.keys):
        places: Sequence[int] = range(1, end + 1)
        for size in range(1, min(MAX_SHARED, end) + 1):
            places = [at for at in places if at >= size and keys[at - size] == keys[end - size]]
            # Numbers may differ only within a name, as in `A1:`.
            is_named = keys is tokens.exact or LETTER.search(tokens.between(end - size, end))
            if is_named and len(places) > 1:
                yield tuple(places)
