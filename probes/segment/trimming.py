"""Where a field ends and the frame starts, in the text that all examples share.

Not all of that text is the frame's: every question may end with a `?`, and every answer with a
bracket that it has opened.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from os.path import commonprefix

from .cuts import Cuts
from .delimiters import DEFAULTS, NUMBER, Marks
from .parses import Parse
from .tokens import LETTER, MARKUP, STOPS, Tokens, shared_endings, words_of

_OPENING = dict(zip(")]}）】」", "([{（【「", strict=True))
_PAIRED = ('"', "'", '"""', "`", "```", "*", "**", "_", "__", "$")
_PLAIN_QUOTES = str.maketrans("“”„«»‘’‚", '"""""\'\'\'')
"""Languages differ in which quotation mark opens, so all are taken alike."""
_NAME_OR_PHRASE = re.compile(r"[_@#<\[].*|\W.*[:：=(\[{]\W*|(?:.*?\b[^\W\d]+\b){3}.*")
_REST_OF_A_TERM = re.compile(r"(?: ?[-+*/×÷^%] ?\d+)+(?=\W)|(?:[%°]\w*|(?:[.@]\w+)+)(?=[\s:,])")
"""What every input may end with, as in `2 + 3`, `5%` or `notes.txt`."""
_BEFORE_A_NAME = re.compile(r"(?! ?[A-Z])[\w .%@]+(?= [A-Z]\w*:$)")  # Q: 5 squared A:
_NAME_AND_VALUE = re.compile(r"\w[\w ]*[:：] *\w")
_DELIMITER = re.compile(r"([^\W\d]+(?: \w+)?:|[-=>|:→—]+) ")
_END_MARK = re.compile(r"\s+(?:[^\w\s.?!][^\w\n]*|END|STOP)$|\s*##|[,|]$", re.MULTILINE)


def label_delimiter(tokens: Tokens, cuts: Cuts, fixed: int, has_opener: bool) -> Marks | None:
    """Of the `fixed` tokens before each cut: the last line with a word, or what no input owns."""
    end = cuts[-1]
    breaks = [at for at in range(end - fixed, end) if tokens.words[at] == "\n"]
    worded = [at for at in breaks if LETTER.search(tokens.between(at, end))]
    markup = [at for at in range(end - fixed, end) if MARKUP.match(tokens.words[at])]
    start = (worded[-1:] or breaks or markup or [_end_of_input(tokens, end, fixed, has_opener)])[0]
    if start == end:  # Only white space is left: a line break, or the space after a question.
        places = tuple((tokens.stops[at],) * 2 for at in cuts)
        if all(tokens.words[at] == "\n" for at in cuts[:-1]):
            return Marks("\n", places)
        is_spaced = all(tokens.text[at : at + 1] in " " for at, _ in places)
        return Marks(" ", places) if is_spaced and (fixed > 2 or tokens.text[-1] == "?") else None
    places = tuple((tokens.starts[at - end + start], tokens.stops[at]) for at in cuts)
    shown = re.sub(r"[^\S\n\t]", " ", re.sub(r"\s*\n\s*", "\n", tokens.between(start, end)))
    is_counted = len({tuple(re.findall(r"\d+", tokens.text[a:b])) for a, b in places}) > 1
    return Marks(re.sub(r"\d+", NUMBER, shown) if is_counted else shown, places)


def without_frame_in_labels(parse: Parse) -> Parse:
    """Move the frame's part of what all labels end with to the example delimiter."""
    followed = parse.labels[: len(parse.all_inputs) - 1]
    for ending, fields in shared_endings(followed):
        if _is_frame(ending, fields, parse):
            for last in parse.labels[len(followed) :]:  # It may lack what parts two examples.
                parts = (ending[:stop] for stop in range(len(ending), -1, -1))
                fields.append(last.removesuffix(next(filter(last[1:].endswith, parts))))
            stands_alone = "\n" in ending or parse.esep == " " or MARKUP.search(ending)
            examples = tuple(zip(parse.inputs, map(str.strip, fields), strict=True))
            esep = ending.strip() + ("" if stands_alone else parse.esep)
            return replace(parse, esep=esep, examples=examples)
    return parse


def without_delimiter_in_labels(parse: Parse) -> Parse:
    """Where the query stops short of the label delimiter, only the labels show it."""
    opening = _DELIMITER.match(commonprefix(parse.labels))  # noqa: RUF071
    if not (opening and parse.lsep in " \n" and len(parse.labels) > 1):
        return parse
    labels = [label[opening.end() :].strip() for label in parse.labels]
    if all(map(_DELIMITER.search, labels)):  # They are lists or records, and it is their own.
        return parse
    examples = tuple(zip(parse.inputs, labels, strict=True))
    return replace(parse, lsep=parse.lsep.strip(" ") + opening[1], examples=examples, is_open=False)


def closes(sign: str, field: str) -> bool:
    """Whether the field has opened a bracket, quotation or tag that `sign` would close."""
    sign, field = sign.translate(_PLAIN_QUOTES), field.translate(_PLAIN_QUOTES)
    if sign in _OPENING:
        return field.count(_OPENING[sign]) > field.count(sign)
    if sign in _PAIRED:
        return words_of(field).count(sign) % 2 == 1
    return sign[1:2] == "/" and sign.replace("/", "")[:-1] in field


def _end_of_input(tokens: Tokens, end: int, fixed: int, has_opener: bool) -> int:
    """An input keeps its sentence's end, what it has opened, and words that name no field."""
    words, kept = tokens.words, end - fixed
    line = tokens.keys.rfind("\n", 0, kept) + 1
    rest = tokens.text[tokens.stops[kept] : tokens.stops[end]]
    follows_a_name = re.match(r"[A-Z]\w*:", tokens.between(line, kept))
    if own := (follows_a_name and _BEFORE_A_NAME.match(rest)) or _REST_OF_A_TERM.match(rest):
        kept += len(words_of(own[0].strip()))
    text = tokens.between(kept, end)
    ends_a_name = re.search(r"(?:[:：=(\[{]\W*|[^\W\d][\"'“「«]?)\Z", text)
    is_phrase = text[-1:].isalpha() and words[end - 1] not in DEFAULTS
    names_a_field = is_phrase or _NAME_OR_PHRASE.fullmatch(text) or (has_opener and ends_a_name)
    for at in range(kept, end):
        word = words[at]
        if word in STOPS:  # But not the dot of a method's name.
            is_own = at == kept or not LETTER.match(tokens.text, tokens.stops[at + 1])
        elif word.isalnum():
            is_own = not (names_a_field or word in DEFAULTS)
        else:
            is_own = at == kept and closes(word, tokens.between(line, at))
        kept = at + 1 if is_own else kept
    return kept


def _is_frame(ending: str, fields: Sequence[str], parse: Parse) -> bool:
    """Whether `ending` is the frame's, which would leave `fields` as the labels."""
    text, lsep = ending.lstrip().translate(_PLAIN_QUOTES), parse.lsep.translate(_PLAIN_QUOTES)
    first, line = words_of(text)[0], text.partition("\n")[0]
    closers = {first, *_OPENING.keys() & {*ending}} - {"'"}  # An apostrophe opens nothing.
    is_quoted = lsep[-1] in "\"'" and text.find(lsep[-1]) > 0  # A label runs to its closing quote.
    if is_quoted or any(all(closes(closer, field) for field in fields) for closer in closers):
        return False
    if first in _OPENING or MARKUP.match(first) or _END_MARK.match(ending):
        return True
    # Signs are the frame's if they stand before the label too, or nothing else parts the examples.
    is_paired = first in words_of(lsep)
    are_signs = not (re.search(r"[\w:]", line) or first in STOPS)
    if (is_paired and first in _PAIRED) or (are_signs and (is_paired or parse.esep == " ")):
        return True
    # Labels that are all the same, or are long, share words by accident.
    differ, are_short = len({*fields}) > 1, all(len(field.split()) <= 3 for field in fields)
    if "\n" in ending.removesuffix(ending.lstrip()):
        if all(map(_NAME_AND_VALUE.match, (line, *fields))):  # One value may never change.
            return False
        is_prose = line[0].isalnum() and not line.isupper()
        return differ and are_short if is_prose else differ or not re.search(r"\d| [a-z]", line)
    if not parse.is_in_a_sentence or any("\n" in field for field in fields):
        return False
    if ending[0].isalpha() and max(map(len, fields)) == 1:  # Most Chinese words are longer.
        return False
    return differ if LETTER.search(MARKUP.sub("", line)) else are_short and "%" not in line
