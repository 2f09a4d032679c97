"""What a reader should check in a parse."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from os.path import commonprefix

from .delimiters import COLONS, find
from .language_model import LanguageModel
from .parses import Parse, Span, shortened
from .splits import TABLE_RULE
from .tokens import STOPS, shared_endings, words_of
from .trimming import closes

_NAMED_LINE = re.compile(r"\n\w+(?: \w+)?[:：]")
"""A line that opens with the name of a field, such as `Final answer:`."""
_NOT_IN_A_HEADER = re.compile(r"[^\w \t,;|]|\d")
"""Names of columns seldom hold numbers or punctuation."""
_AROUND = re.compile(r'^\W+|[-*|" ]+$')
"""A name's bullet, quotes or emphasis."""
_RUNS_ON = re.compile(r"[\s.,;:。，-]*+(?!\w+\Z|[A-Z]+\s*\Z)\w")
"""An `esep` with words that no closing sign parts from the label. A lone `but` or `END` is none."""
_HEADER = 7.0
"""Nats by which the first example must beat the next two as the names of the columns."""
_SET_APART = "if it is no example, put a blank line below it"


def ambiguity(best: Parse, rival: Parse, margin: float) -> str:
    is_same_pair = (rival.lsep, rival.esep) == (best.lsep, best.esep)
    return (
        f"the prompt is ambiguous: lsep {rival.lsep!r} with esep {rival.esep!r}"
        f"{', cut in other places,' * is_same_pair} is only {margin:.1f} nats behind; "
        "use delimiters that the examples do not contain"
    )


def header_doubts(parse: Parse, lm: LanguageModel) -> Iterator[str]:
    """A header names the kind of the rest: `Country: Peru, Chad` beats `Peru: Chad, Country`."""
    both = parse.all_inputs, parse.labels
    columns = [[shortened(_AROUND.sub("", field), 30) for field in own[:4]] for own in both]
    if len(parse.labels) < 2 or _NOT_IN_A_HEADER.search(columns[0][0] + columns[1][0]):
        return
    turns = (own[at:] + own[:at] for at in range(len(parse.labels[:3])) for own in columns)
    lists = [Span(f"{x[:1].upper()}{x[1:]}: {', '.join(rest)}", ends=True) for x, *rest in turns]
    scores = lm.log_likelihoods(lists)
    first, *later = (scores[x] + scores[y] for x, y in zip(lists[::2], lists[1::2], strict=True))
    if first > max(later) + _HEADER:
        yield f"the first example, {parse.examples[0]}, reads like a header; {_SET_APART}"


def warnings_about(parse: Parse) -> Iterator[str]:
    """Those that hold however clear the margin is."""
    if parse.examples:
        yield from islice(_misfits(parse), 1)
    if parse.query is None:
        yield (
            f"the prompt has no open query: it ends with a label, not with {parse.lsep!r}; "
            "such prompts are often misread, so check the examples"
        )
    elif not parse.is_open and not parse.lsep.isspace():
        yield f"the query {shortened(parse.query)!r} is not followed by {parse.lsep!r}"
    if parse.instruction and _holds_an_example(parse.instruction, parse.lsep):
        yield (
            f"{shortened(parse.instruction)!r} was read as an instruction, though it holds "
            f"{parse.lsep!r}; if it is an example, write it like the others"
        )
    if _RUNS_ON.match(parse.esep):
        yield (
            f"{shortened(parse.esep.strip())!r} follows every label, and was taken for the frame; "
            "if it belongs to the labels, give what parts the examples as --esep"
        )
    if parse.aside:
        yield f"{shortened(parse.aside)!r}, above the query, was read as an instruction"
    inputs = Counter(x for x, _ in dict.fromkeys(parse.examples))
    if twice := [x for x, count in inputs.items() if count > 1]:
        yield f"the input {shortened(twice[0])!r} has several labels, and may be part of the frame"
    if names := _repeated_names(parse.all_inputs):
        yield (
            f"most inputs repeat a few names ({shortened(', '.join(names))}); if those are fields, "
            "give each example all of them, spelled alike, or name the label's with --lsep"
        )


def _misfits(parse: Parse) -> Iterator[str]:
    """Signs that the labels hold a part of the frame, or that one example is unlike the rest."""
    inputs, labels = parse.all_inputs, parse.labels
    lines = [x.count("\n") for x in inputs]
    only_the_last_has_lines = len(labels) > 1 and [y for y in labels if "\n" in y] == labels[-1:]
    pass_their_quote = parse.lsep[-1] in "\"'" and all(parse.lsep[-1] in y for y in labels)
    hold_a_name = any(map(_NAMED_LINE.search, labels))
    if parse.straddles or only_the_last_has_lines or pass_their_quote or hold_a_name:
        yield (
            f"the label {shortened(max(labels, key=len))!r} may run on into the frame; "
            "open all examples with the same field, and give that field a name"
        )
    could_shift = parse.esep == "\n" and parse.instruction  # It may be the first input.
    if parse.lsep == "\n" and (len({*lines}) > 1 or not parse.query or could_shift):
        yield "no delimiter marks the labels, so each was taken to be its example's last line"
    has_an_opener = re.search(r"[^\w ]|\w \w", commonprefix(inputs))  # noqa: RUF071
    is_loose = len({*lines}) > 1 or (parse.esep == "\n\n\n" and lines[0])
    if parse.instruction and is_loose and not has_an_opener:
        yield "nothing marks where the first example starts, so the instruction may hold some of it"
    if len(labels) > 1:
        yield from _contrasts(parse)


def _contrasts(parse: Parse) -> Iterator[str]:
    """The misfits that it takes two examples to show."""
    inputs, labels = parse.all_inputs, parse.labels
    rows = [x + y for x, y in zip(inputs, labels, strict=False)]
    if ending := _doubtful_ending(labels):
        yield f"every label ends with {shortened(ending)!r}; if none should, add it to --esep"
    opening = commonprefix([*map(words_of, labels)])  # noqa: RUF071
    if opening and parse.lsep in " \n":
        yield f"every label starts with {shortened(opening[0])!r}; it may be the --lsep"
    # What was read as the last example may be a query, open at a delimiter that was missed.
    end = words_of(f"- {labels[-1]}")[-1]
    if not parse.query and all(end in row and not row.endswith(end) for row in rows[:-1]):
        yield f"the prompt ends with {end!r}, which every example holds; it may be the --lsep"
    could_be_header = [not _NOT_IN_A_HEADER.search(row) for row in rows]
    # Plain words on both sides of every tab are a list of pairs, which seldom has a header.
    is_a_table = parse.esep == "\n" and parse.lsep in {*",;|", "\t" * (not all(could_be_header))}
    has_a_header = parse.lsep in (parse.instruction or "").split("\n")[-1]
    if is_a_table and could_be_header[0] and not has_a_header:
        yield f"the first example could name the columns of a table; {_SET_APART}"
    *counts, in_query = (len(find(x, parse.lsep).places) for x in inputs)
    if parse.is_open and parse.lsep not in " \n" and in_query < min(counts):
        yield f"every input holds {parse.lsep!r} more often than the query; labels may start sooner"
    if not parse.query and all(y.count("\n") > labels[-1].count("\n") for y in labels[:-1]):
        yield "the last example has fewer lines than the others, and may be a query with no label"
    if _first_stands_out(parse):
        yield f"the first example is much longer than the others, or opens otherwise; {_SET_APART}"


def _doubtful_ending(labels: list[str]) -> str | None:
    """What all labels end with, unless it only closes their own brackets or sentences."""
    ending, rests = next(shared_endings(labels), ("", []))
    ending = re.sub(r"^\w+", "", ending)  # In Chinese, the end of a word that varies.
    are_sentences = any(len(words_of(rest)) > 3 for rest in rests)
    own = {*STOPS, ";"} if are_sentences else {".", "?"}
    others = {*words_of("".join(ending.split()))} - own
    return None if all(closes(word, rest) for word in others for rest in rests) else ending


def _first_stands_out(parse: Parse) -> bool:
    """Whether the first example may be a header, or the last line of the instruction."""
    opening, *openings = (re.sub(r"\d", "0", x[:1]) for x in parse.all_inputs)
    if len(openings) > 1 and len({*openings}) == 1 and not openings[0].isalpha():
        return opening != openings[0]
    if "\n" in parse.lsep or not parse.esep.isspace():
        return False
    first, *later = (x[:1].isupper() + (y or "")[:1].isupper() for x, y in parse.examples)
    has_capitals = first == 2 and len(later) > 1 and not any(later)
    has_a_name = [x for x in parse.all_inputs if re.match(r"\w+: ", x)] == parse.inputs[:1]
    lengths = ([len(field.split()) for field in own] for own in (parse.inputs, parse.labels))
    is_long = not parse.instruction and any(own[0] > 2 * max(own[1:]) for own in lengths)
    return has_capitals or has_a_name or is_long


def _holds_an_example(instruction: str, lsep: str) -> bool:
    if lsep == "\n" or TABLE_RULE.search(instruction):  # A header holds the delimiter by rights.
        return False
    # A space delimits only after a question, so the question mark is looked for in its place.
    stops = [stop for _, stop in find(f"\n{instruction}", lsep.strip(" ") or "?").places]
    # A colon that ends a line only introduces what follows.
    return any(lsep[0] == "\n" or instruction[stop - 1 : stop] not in "\n" for stop in stops)


def _repeated_names(inputs: list[str]) -> list[str]:
    """Short inputs that recur, whatever their numbers, case and punctuation, may name fields."""
    words = (re.findall(r"[^\W\d]+", x) for x in inputs if not any(c in x for c in COLONS))
    counts = Counter(" ".join(own).casefold() for own in words if 0 < len(own) <= 3)
    names = [name for name, count in counts.items() if count > 1]
    is_most = 2 * sum(counts[name] for name in names) > len(inputs)
    return names if is_most and len({name.split()[0] for name in counts}) > 1 else []
