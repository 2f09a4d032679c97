"""Patterns of the text around the examples: headings above them, and asides before the query."""

import re

TABLE_RULE = re.compile(r"(?m)^(?=.*-)(?=.*\|)[-:+| ]+$")
"""The line under a table's header, such as `|---|---|`."""

_TASK_LINE = r"(task|instructions?) *[:：].*"  # Task: translate
_LABEL_COLUMN = (
    "answer|category|class|gold|label|output|response|result|sentiment|target|translation"
)
_HEADER_ROW = rf".*[,;|\t][ \"]*(\w+[ _])?({_LABEL_COLUMN})\W*"  # text,true_label
HEADING = re.compile(rf"(?i){_TASK_LINE}|{_HEADER_ROW}")
"""A first line that has the form of an example, but is none."""

_CUE = r"\b(?i:now|new|your|next|here|this|below|above|following|examples?)\b"
_ASIDE_LINE = "|".join(
    (
        rf"(?!.*: \S)(?=.*{_CUE})[A-Z(*].*+",  # `Now try this one.`, but no `Name: value`
        r"[A-Z].*:",  # Solve the last one:
        r"#+ [^\W\d].*+",  # A Markdown heading
        r"[-=]{3,}",  # A rule
        r"</\w+s>",  # </examples>
    )
)
ASIDE = re.compile(rf"(?<=\S)\s*\n((?:(?:{_ASIDE_LINE}) *+(?:\n\s*+|\Z)){{1,4}})\Z")
"""Up to four lines that introduce the query, as group 1. Search only as far as the query."""
