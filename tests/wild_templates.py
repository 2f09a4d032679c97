"""Seeded few-shot prompts with model-written contents, in the styles that shaped the warnings."""

from held_out_templates import CHOICES, EXAM
from more_templates import (
    ALL,
    LINES,
    NUMBERS,
    PASSAGES,
    SENTENCES,
    SHORT,
    WORDS,
    WORKED,
    drawn_from,
)

REVIEWS = [
    ("A slow start, but the last hour is superb.", "The film ends well.", "positive"),
    ("I want my two hours back", "The writer had fun.", "negative"),
    ("Fine. Nothing more, nothing less.", "It was average.", "neutral"),
    ("Who thought this was funny?", "The jokes land.", "negative"),
    ("Best pizza in town - and it's cheap!", "The food is good.", "positive"),
    ("The room was small and the bed is hard.", "The stay was cosy.", "negative"),
    ("10/10, would stay again", "The guest may return.", "positive"),
]
FACTS = [
    ("What is the capital of Peru?", "geography", "Lima"),
    ("Who painted The Night Watch?", "art", "Rembrandt van Rijn"),
    ("When did the Berlin Wall fall?", "history", "1989"),
    ("Which planet is the largest?", "science", "Jupiter"),
    ("How long is a marathon?", "sport", "42.2 km"),
    ("Where is the Louvre?", "travel", "Paris, France"),
    ("What do pandas eat?", "nature", "bamboo"),
]
FRENCH = [
    ("I am hungry.", "informal", "J'ai faim."),
    ("Where is the station?", "formal", "Où est la gare ?"),
    ("The cat sleeps, the dog barks.", "neutral", "Le chat dort, le chien aboie."),
    ("See you tomorrow!", "informal", "À demain !"),
    ("We have two children.", "neutral", "Nous avons deux enfants."),
    ("The shop is closed.", "formal", "Le magasin est fermé."),
]
CODE = [
    ("Count the users", "users(id)", "SELECT COUNT(*) FROM users;"),
    ("List cities, A to Z", "city(name)", "SELECT name\nFROM city\nORDER BY name;"),
    ("Add two numbers", "add(a, b)", "def add(a, b):\n    return a + b"),
    ("Show hidden files", "shell", "ls -a"),
    ("Square each item", "xs", "[x * x for x in xs]"),
    ("Print a greeting", "stdout", 'print("hello")'),
]
TEXT = [SENTENCES, REVIEWS]
ROWS = [*LINES, REVIEWS, FACTS, FRENCH]
ANY = [*ALL, REVIEWS, FACTS, FRENCH, CODE]
ABOVE = [
    *["", "", "", "<s>", "Here are some examples:\n", "Do as in the examples.\n\n"],
    "You are a helpful assistant. Read each item, then reply.\nBe brief: one line is enough.\n\n",
    "## Task\nComplete the last item.\n\n## Examples\n\n",
]


def style(example, separator="\n\n", pools=ANY, above=ABOVE, before_query=""):
    """In an example, $x and $z are inputs, $a to $d options, $y the label and $n the number."""
    return example, separator, pools, above, before_query


def turns(example, separator="", above=("",)):
    return style(example, separator, ANY, above)


STYLES = {
    # Evaluation harnesses, and templates in the manner of PromptSource and FLAN.
    "rte": style("$x\nQuestion: $z True or False?\nAnswer: $y", pools=[REVIEWS]),
    "anli": style('$x\nBased on that, is it true that "$z"? Yes, no, or maybe? $y', pools=TEXT),
    "suppose": style('Suppose $x Can we infer that "$z"? Yes or no?\n$y', pools=TEXT),
    "does it follow": style("$x\n\nDoes it follow that $z\n\n$y", "\n\n\n", TEXT),
    "given that": style("Given that $x Therefore, it must be that $z? $y", pools=TEXT),
    "quoted question": style('$x\n\nAnswer this: "$z"\n$y', "\n\n\n", [PASSAGES]),
    "tl;dr": style("$x\n\nTL;DR: $y", pools=[PASSAGES, *TEXT]),
    "summarise": style("Summarize this article:\n\n$x\n\n$y", "\n\n\n", TEXT),
    "two lines": style("Translate to French: $x\n$y", pools=[FRENCH, WORDS]),
    "t5": style("translate English to French: $x => $y", "\n", [FRENCH, WORDS]),
    "how do you say": style('How do you say "$x" in French? $y', "\n", [FRENCH, WORDS]),
    "wmt": style("English phrase: $x\nFrench phrase: $y", pools=[FRENCH]),
    "xglm": style("English: $x = French: $y", "\n", [FRENCH, WORDS]),
    "it was": style("$x It was $y.", "\n", TEXT),
    "all in all": style("Review: $x All in all, it was $y", "\n", TEXT),
    "sentiment is": style("$x\nThe sentiment of this review is $y.", pools=TEXT),
    "answer is": style("Q: $x\nA: The answer is $y.", pools=[FACTS, NUMBERS]),
    "reason first": style("Q: $x\nA: Think of $z. So the answer is $y.", pools=[FACTS]),
    "thought": style("Question: $x\nThought: $z\nFinal Answer: $y"),
    "react": style("Question: $x\nThought $n: $z\nAction $n: Finish[$y]", "\n", [FACTS]),
    "gsm8k": style("Question: $x\nAnswer: $z\n#### $y", pools=[NUMBERS, FACTS]),
    "minerva": style(
        "Problem:\n$x\n\nSolution:\n$z\nFinal Answer: The final answer is $y. I hope it is right.",
        pools=[NUMBERS],
    ),
    "in brackets": style("$x\n(A) $a (B) $b (C) $c (D) $d\nAnswer: ($y)", "\n\n", [CHOICES], EXAM),
    "big-bench": style(
        "Q: $x\n  choice: $a\n  choice: $b\n  choice: $c\n  choice: $d\nA: $y", pools=[CHOICES]
    ),
    "numbered exam": style("$n. $x\na) $a\nb) $b\nc) $c\nd) $d\nCorrect: $y", pools=[CHOICES]),
    "choices inline": style("Question: $x Choices: $a, $b, $c, $d. Answer: $y", "\n", [CHOICES]),
    "pick": style("$x\nPick one of:\n- $a\n- $b\n- $c\n- $d\n\n$y", "\n\n\n", [CHOICES]),
    "ceval": style("$x\nA. $a\nB. $b\nC. $c\nD. $d\n答案：$y", pools=[CHOICES]),
    "title": style("Title: $z\n\nBackground: $x\n\nQ: What is it about?\n\nA: $y", pools=TEXT),
    "hint in name": style("Text: $x\nSentiment (positive, negative or neutral): $y", pools=TEXT),
    "long name": style("Here is a review: $x\nThe one word that best sums it up: $y", pools=TEXT),
    "no colons": style("QUESTION\n$x\nANSWER\n$y"),
    "dotted": style("Q. $x\nA. $y", pools=ROWS),
    "parenthesis": style("Q$n) $x\nA$n) $y"),
    "label and unit": style("Review: $x\nThis one is $y overall.", pools=TEXT),
    "cloze": style("The word $x translates to $y in that language.", "\n", [WORDS]),
    "if then": style("If the input is $x, then the output is $y.", "\n", SHORT),
    "equals": style("What is $x? It equals $y.", "\n", [NUMBERS]),
    "says": style('When I say "$x", you say "$y".', "\n", ROWS),
    "analogy": style("$x is to $y", " as ", [WORDS], [""]),
    "end token": style("Input: $x\nOutput: $y <|endoftext|>", "\n"),
    "end word": style("$x\n\n###\n\n $y END", "\n", ROWS),
    "sep token": style("$x [SEP] $y [EOS]", "\n", ROWS),
    "rule": style("Input: $x\nOutput: $y", "\n\n==========\n\n"),
    "banner": style("--- Example $n ---\nInput: $x\nOutput: $y"),
    "begin and end": style("BEGIN EXAMPLE\nIn: $x\nOut: $y\nEND EXAMPLE"),
    "example colon": style("Example $n:\n$x\n=> $y", pools=ROWS),
    "example of": style("Example $n of 9: $x\nLabel: $y", pools=ROWS),
    "bare lines": style("$x\n$y", pools=ROWS, above=[""]),
    # Chat markup.
    "mistral": turns("[INST] $x [/INST]$y</s>", above=["<s>"]),
    "llama system": turns(
        "$x [/INST] $y </s><s>[INST] ", above=["<s>[INST] <<SYS>>\nBe brief.\n<</SYS>>\n\n"]
    ),
    "phi": turns("<|user|>\n$x<|end|>\n<|assistant|>\n$y<|end|>", "\n"),
    "phi 4": turns(
        "<|im_start|>user<|im_sep|>$x<|im_end|><|im_start|>assistant<|im_sep|>$y<|im_end|>"
    ),
    "deepseek": turns("<｜User｜>$x<｜Assistant｜>$y<｜end▁of▁sentence｜>"),
    "command r": turns(
        "<|START_OF_TURN_TOKEN|><|USER_TOKEN|>$x<|END_OF_TURN_TOKEN|>"
        "<|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|>$y<|END_OF_TURN_TOKEN|>",
        above=["<BOS_TOKEN>"],
    ),
    "harmony": turns(
        "<|start|>user<|message|>$x<|end|><|start|>assistant<|channel|>final<|message|>$y<|end|>"
    ),
    "openchat": turns(
        "GPT4 Correct User: $x<|end_of_turn|>GPT4 Correct Assistant: $y<|end_of_turn|>"
    ),
    "guanaco": turns("### Human: $x### Assistant: $y"),
    "human and bot": turns("<human>: $x\n<bot>: $y", "\n"),
    "rounds": turns("[Round $n]\n\n问：$x\n\n答：$y", "\n\n"),
    "thinking": turns("User: $x\nAssistant: <think>$z</think>\n<answer>$y</answer>", "\n\n"),
    "log": style("[10:0$n] alice: $x\n[10:0$n] bot: $y", "\n", ROWS),
    "messages": style(
        '  {"role": "user", "content": "$x"},\n  {"role": "assistant", "content": "$y"}',
        ",\n",
        ROWS,
        ["[\n", 'messages = [\n  {"role": "system", "content": "Be brief."},\n'],
    ),
    # Data formats and code.
    "json label": style('Text: $x\nJSON: {"label": "$y"}', pools=ROWS),
    "json id": style('{"id": $n, "text": "$x", "label": "$y"}', "\n", ROWS),
    "json number": style('{"sum": "$x", "value": $y}', "\n", [NUMBERS]),
    "json more": style('{"text": "$x", "label": "$y", "split": "train"}', "\n", ROWS),
    "json map": style('  "$x": "$y"', ",\n", ROWS, ["{\n", "answers = {\n"]),
    "json fence": style('Input: $x\nOutput:\n```json\n{\n  "answer": "$y"\n}\n```', pools=ROWS),
    "tuples": style('    ("$x", "$y")', ",\n", ROWS, ["pairs = [\n"]),
    "keywords": style('Example(question="$x", answer="$y")', ",\n", ROWS, ["", "demos = [\n"]),
    "yaml bare": style("- input: $x\n  output: $y", "\n", ROWS, ["", "examples:\n"]),
    "yaml block": style("- input: |\n    $x\n  output: |\n    $y", "\n", ROWS, ["", "cases:\n"]),
    "yaml documents": style("id: $n\ntext: $x\nlabel: $y", "\n---\n", ROWS, ["", "---\n"]),
    "ini": style("[example$n]\ninput = $x\noutput = $y", pools=ROWS),
    "xml attributes": style('<item text="$x" label="$y"/>', "\n", ROWS, ["", "<items>\n"]),
    "xml mixed": style('<case input="$x">$y</case>', "\n", ROWS),
    "xml blocks": style("<example>\n<input>\n$x\n</input>\n<output>\n$y\n</output>\n</example>"),
    "xml around": style("<example>\nH: $x\nA: $y\n</example>", "\n"),
    "html rows": style("<tr><td>$x</td><td>$y</td></tr>", "\n", ROWS, ["", "<table>\n"]),
    "html list": style("<dt>$x</dt>\n<dd>$y</dd>", "\n", ROWS, ["", "<dl>\n"]),
    "latex rows": style("$x & $y \\\\", "\n", ROWS, ["", "\\begin{tabular}{ll}\n"]),
    "latex commands": style("\\question{$x}\n\\answer{$y}", pools=ROWS),
    "repl": style(">>> $x\n$y", "\n", [NUMBERS], ["", "Python 3.12.1\n"]),
    "notebook": style("In [$n]: $x\nOut[$n]: $y", pools=ROWS),
    "shell": style("$$ lookup '$x'\n$y", "\n", ROWS),
    "print": style('print(f("$x"))  # $y', "\n", ROWS),
    "call": style("f($x) = $y", "\n", SHORT),
    "jest": style('expect(f("$x")).toBe("$y");', "\n", ROWS),
    "unittest": style('self.assertEqual(f("$x"), "$y")', "\n", ROWS),
    "assignments": style('text = "$x"\nlabel = "$y"', pools=ROWS),
    "sql comment": style("-- $x\n$y", pools=[CODE]),
    "c comment": style("/* $x */\n$y", pools=[CODE]),
    "code fence": style("Task: $x\n```python\n$y\n```", pools=[CODE]),
    "insert": style("INSERT INTO t VALUES ('$x', '$y');", "\n", SHORT),
    "prolog": style("maps($x, $y).", "\n", [WORDS]),
    # Tables and lists.
    "table": style("| $x | $y |", "\n", ROWS, ["| Input | Output |\n|---|---|\n", ""]),
    "wide table": style(
        "| $n | $x | $z | $y |",
        "\n",
        ROWS,
        ["Fill in the table.\n\n| # | Text | Note | Label |\n|:--|:--|:--|--:|\n"],
    ),
    "open table": style("$x | $y", "\n", ROWS, ["Input | Output\n--- | ---\n"]),
    "csv header": style("$x,$y", "\n", SHORT, ["input,output\n", "word,answer\n"]),
    "csv quoted": style('"$x","$y"', "\n", ROWS, ["", '"text","label"\n', "text,label\n"]),
    "csv wide": style("$n,$x,$z,$y", "\n", SHORT, ["", "id,text,note,label\n"]),
    "semicolons": style("$x;$y", "\n", SHORT, ["", "source;target\n"]),
    "tsv header": style("$x\t$y", "\n", ROWS, ["sentence\tlabel\n", "Question\tAnswer\n"]),
    "three bars": style("$x ||| $z ||| $y", "\n", ROWS),
    "numbered arrows": style("$n) $x -> $y", "\n", ROWS),
    "numbered quotes": style('$n. "$x" - $y', "\n", ROWS),
    "bullet colon": style("- $x: $y", "\n", [*SHORT, FACTS]),
    "bullet dash": style("- $x - $y", "\n", [WORDS, FACTS]),
    "bold term": style("- **$x**: $y", "\n", ROWS),
    "bold label": style("$x — **$y**", "\n", ROWS),
    "nested bullets": style("- $x\n  - $y", "\n", ROWS),
    "bullet fields": style("**Example $n**\n- Input: `$x`\n- Output: `$y`", pools=ROWS),
    "in parentheses": style("$x ($y)", "\n", [WORDS, REVIEWS, FACTS]),
    "tagged": style("$x [$y]", "\n", [WORDS, REVIEWS, FACTS]),
    "quote block": style("> $x\n\n$y", pools=ROWS),
    "heading": style("## $x\n$y", pools=[FACTS, WORKED], above=["", "# FAQ\n\n"]),
    "emoji": style("❓ $x\n✅ $y", pools=ROWS),
    "korean": style("질문: $x\n답변: $y"),
    "corner quotes": style("「$x」の答えは「$y」です。", "\n", SHORT),
    # Text between the examples and the query.
    "your turn": style("Input: $x\nOutput: $y", before_query="Now it is your turn.\n\n"),
    "now answer": style("Q: $x\nA: $y", before_query="Now answer the following question:\n"),
    "query heading": style("Text: $x\nLabel: $y", before_query="### Your task\n"),
    "arrows and turn": style("$x -> $y", "\n", ROWS, before_query="\nNow do this one:\n"),
    "lines and turn": style("$x => $y", "\n", ROWS, before_query="Complete this.\n"),
    "closed list": style(
        "<example>\n<q>$x</q>\n<a>$y</a>\n</example>",
        "\n",
        above=["<examples>\n"],
        before_query="</examples>\n\nHere is the real one.\n",
    ),
    "now complete": style(
        "Example $n-\nInput: $x\nOutput: $y", before_query="Now complete this example -\n"
    ),
}


def drawn(seed):
    return drawn_from(STYLES, seed, line_ends=["\n"] * 6 + ["\r\n", " \n"])
