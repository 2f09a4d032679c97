"""What a reader should check in a parse. Each check returns its warning, or None."""

import re
from collections import Counter
from os.path import commonprefix

from .delimiters import BLANK_LINE, COLONS, find
from .parses import Parse, shortened
from .surroundings import TABLE_RULE
from .trimming import TOKEN

_NAMED_LINE = re.compile(r"\n\w+(?: \w+)?[:：]")
"""A line that opens with the name of a field, such as `Final answer:`."""
_WORDS_OR_BAR = re.compile(r"\W.*\w|\|")
"""In a tail, more than a shared suffix or full stop: ` in French`, ` |`."""
_WORD = re.compile(r"[^\W\d]+")
_SIGN = re.compile(r"[^\w ]")
_NOT_IN_A_HEADER = re.compile(r"[^\w \t,|]|\d")
"""Names of columns seldom hold numbers or punctuation."""
_SET_APART = "if it is no example, put a blank line below it"


def ambiguity(rival: Parse, margin: float) -> str:
    return (
        f"the prompt is ambiguous: lsep {rival.lsep!r} with esep {rival.esep!r} is only "
        f"{margin:.1f} nats behind; use delimiters that the examples do not contain"
    )


def warnings_about(parse: Parse) -> list[str]:
    """Those that hold however clear the margin is."""
    checks = (_first_misfit, _query_not_open, _example_in_instruction, _aside, _repeated_names)
    return [warning for check in checks if (warning := check(parse))]


def _first_misfit(parse: Parse) -> str | None:
    """A sign that the labels hold a part of the frame, or that one example is unlike the rest."""
    checks = [_label_runs_on, _unmarked_labels]
    if len(parse.examples) < 2:
        checks += [_examples_in_query]
    else:
        checks += [_shared_tail, _ends_with_lsep, _odd_first_example, _header_as_example]
    return next((warning for check in checks if (warning := check(parse))), None)


def _label_runs_on(parse: Parse) -> str | None:
    labels = parse.labels
    if not labels:
        return None
    # If each input's first lines went to the label above, the first input's are the instruction.
    if parse.esep == "\n":
        all_have_a_gap = all("\n" in label for label in labels)
    else:
        all_have_a_gap = all(map(BLANK_LINE.search, labels))
    is_shifted = bool(parse.instruction) and all_have_a_gap
    holds_a_field = any(map(_NAMED_LINE.search, labels))
    with_breaks = [label for label in labels if "\n" in label]
    only_the_last_has_lines = len(labels) > 1 and with_breaks == labels[-1:]
    if not (parse.straddles or is_shifted or holds_a_field or only_the_last_has_lines):
        return None
    return (
        f"the label {shortened(max(labels, key=len))!r} may run on into the frame; "
        "open all examples with the same field, and give that field a name"
    )


def _unmarked_labels(parse: Parse) -> str | None:
    line_counts = {x.count("\n") for x in parse.inputs}
    if parse.lsep == "\n" and len(line_counts) > 1:
        return "no delimiter marks the labels, so each was taken to be its example's last line"
    return None


def _examples_in_query(parse: Parse) -> str | None:
    extra_lines = (parse.query or "").count("\n") - "".join(parse.inputs).count("\n")
    if extra_lines > 2:
        return "the query has many more lines than the one example, and may hold others"
    return None


def _shared_tail(parse: Parse) -> str | None:
    # Labels that are all the same share a tail anyway. It is suspect only after a phrase.
    is_suspect = len(set(parse.labels)) > 1 or " " in parse.lsep
    if is_suspect and _WORDS_OR_BAR.search(parse.tail):
        return f"every label ends with {shortened(parse.tail)!r}; if none should, add it to --esep"
    return None


def _ends_with_lsep(parse: Parse) -> str | None:
    """What was read as the last example may be a query, open at a delimiter that was missed."""
    if parse.query:
        return None
    end = TOKEN.findall("-" + parse.labels[-1])[-1]  # The dash gives an empty label a token.
    others = zip(parse.inputs[:-1], parse.labels[:-1], strict=True)
    if all(end in f"{x} {y}" and not y.endswith(end) for x, y in others):
        return f"the prompt ends with {end!r}, which every example holds; it may be the --lsep"
    return None


def _odd_first_example(parse: Parse) -> str | None:
    """It may be an instruction, or have one joined to it."""
    inputs = parse.inputs
    is_a_list = parse.esep.isspace() and not parse.lsep.startswith("\n") and not parse.instruction
    is_long = is_a_list and (_first_is_long(inputs) or _first_is_long(parse.labels))
    opener = commonprefix([*inputs[1:], parse.query or inputs[0]])  # noqa: RUF071
    lacks_the_opener = bool(_SIGN.search(opener)) and not inputs[0].startswith(opener[:4])
    if is_long or lacks_the_opener:
        return f"the first example is much longer than the others, or opens otherwise; {_SET_APART}"
    return None


def _first_is_long(fields: list[str]) -> bool:
    first, *later = (len(field.split()) for field in fields)
    return first > 2 * max(later)


def _header_as_example(parse: Parse) -> str | None:
    rows = zip(parse.inputs, parse.labels, strict=True)
    could_be_header = [not _NOT_IN_A_HEADER.search(x + y) for x, y in rows]
    # Plain words on both sides of every tab are a list of pairs, which seldom has a header.
    separators = {*",;|"} if all(could_be_header) else {*",;|\t"}
    is_a_table = parse.esep == "\n" and parse.lsep in separators
    has_a_header = parse.lsep in (parse.instruction or "").split("\n")[-1]
    if is_a_table and could_be_header[0] and not has_a_header:
        return f"the first example could name the columns of a table; {_SET_APART}"
    return None


def _query_not_open(parse: Parse) -> str | None:
    if parse.query is None:
        return f"the prompt has no open query: it ends with a label, not with {parse.lsep!r}"
    if not parse.is_open and not parse.lsep.isspace():
        return f"the query {shortened(parse.query)!r} is not followed by {parse.lsep!r}"
    return None


def _example_in_instruction(parse: Parse) -> str | None:
    above = parse.instruction or ""
    if TABLE_RULE.search(above):  # A table's header holds the delimiter by rights.
        return None
    # A space delimits only after a question, so the question mark is looked for in its place.
    places = find(above, parse.lsep.strip(" ") or "?").places
    # A colon that ends a line only introduces what follows.
    has_text_after = any(above[stop : stop + 1] not in ("", "\n") for _, stop in places)
    opens_a_line = bool(places) and parse.lsep.startswith("\n")
    if not (has_text_after or opens_a_line):
        return None
    return (
        f"{shortened(above)!r} was read as an instruction, though it holds "
        f"{parse.lsep!r}; if it is an example, write it like the others"
    )


def _aside(parse: Parse) -> str | None:
    if parse.aside:
        return f"{shortened(parse.aside)!r}, above the query, was read as an instruction"
    return None


def _repeated_names(parse: Parse) -> str | None:
    """Short inputs that recur, whatever their numbers, case and punctuation, may name fields."""
    inputs = [*parse.inputs, parse.query] if parse.query else parse.inputs
    words = (_WORD.findall(x) for x in inputs if not any(colon in x for colon in COLONS))
    counts = Counter(" ".join(own).casefold() for own in words if 0 < len(own) <= 3)
    names = [name for name, count in counts.items() if count > 1]
    is_most = 2 * sum(counts[name] for name in names) > len(inputs)
    first_words = {name.split()[0] for name in counts}
    if not is_most or len(first_words) < 2:
        return None
    return (
        f"most inputs repeat a few names ({shortened(', '.join(names))}); if those are fields, "
        "give each example all of them, spelled alike, or name the label's with --lsep"
    )
