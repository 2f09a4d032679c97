"""Seeded few-shot prompts with model-written contents, in kinds that were once held out."""

import json
import re

from held_out_templates import CHOICES
from more_templates import ALL, LINES, NUMBERS, PASSAGES, SENTENCES, WORDS, WORKED, drawn_from

# Each row is an input, a second input for the styles that have one, and a label.
PAIRS = [
    ("Two boys are rowing across a lake.", "Some children are in a boat.", "True"),
    ("The shop, founded in 1962, never closed.", "The shop shut in 1980.", "False"),
    ("A woman tunes a cello backstage.", "She will play Bach tonight.", "Neither"),
    ("Mr. Adeyemi sold all 40 tickets.", "No ticket was left unsold.", "True"),
    ("It hasn't rained here since June.", "July was very wet here.", "False"),
    ("The dog waits by the gate.", "Its owner is a nurse.", "Neither"),
]
REVIEWS = [
    ("a warm , funny film that earns its ending .", "", "positive"),
    ("Two hours I won't get back.", "", "negative"),
    ("The cast is superb; the score, even better!", "", "positive"),
    ("Who approved this script?", "", "negative"),
    ("slow , muddled and oddly smug", "", "negative"),
    ("I went twice. I'd go again.", "", "positive"),
]
GERMAN = [
    ("The train leaves at 6:15.", "", "Der Zug fährt um 6:15 Uhr ab."),
    ("Where did you put the keys?", "", "Wo hast du die Schlüssel hingelegt?"),
    ("If it snows, we'll stay home.", "", "Wenn es schneit, bleiben wir zu Hause."),
    ("Good luck!", "", "Viel Glück!"),
    ("I am tired. Let us go.", "", "Ich bin müde. Lass uns gehen."),
    ("My sister repairs old clocks.", "", "Meine Schwester repariert alte Uhren."),
]
FACTS = [
    ("What is the capital of Peru?", "Lima has been Peru's capital since 1821.", "Lima"),
    ("Who wrote Frankenstein?", "Mary Shelley published it in 1818.", "Mary Shelley"),
    ("How many legs has a spider?", "Spiders, unlike insects, have eight legs.", "eight"),
    ("When did the Berlin Wall fall?", "The crossings opened in November 1989.", "1989"),
    ("Which metal has the symbol Fe?", "Iron (Latin: ferrum) is element 26.", "iron"),
    ("What is the largest ocean?", "The Pacific is the widest. It is deep, too.", "the Pacific"),
]
CAPITALS = [
    *(("Kenya", "", "Nairobi"), ("New Zealand", "", "Wellington"), ("Colombia", "", "Bogotá")),
    *(("Malaysia", "", "Kuala Lumpur"), ("Norway", "", "Oslo"), ("Costa Rica", "", "San José")),
]
SQL = [
    ("How many users are there?", "users(id, name)", "SELECT COUNT(*) FROM users;"),
    ("List books under $10.", "books(name, cost)", "SELECT name\nFROM books\nWHERE cost < 10;"),
    ("Find the top score.", "games(player, score)", "SELECT MAX(score) FROM games;"),
    ("Count staff by team.", "staff(id, team)", "SELECT team, COUNT(*)\nFROM staff\nGROUP BY 1;"),
    ("Which pets are cats?", "pets(name, kind)", "SELECT name FROM pets WHERE kind = 'cat';"),
    ("Sort the towns by size.", "towns(name, pop)", "SELECT name FROM towns ORDER BY pop;"),
]
CODE = [
    ("Double a number.", "", "def double(n):\n    return 2 * n"),
    ("Get the last item of a list.", "", "def last(items):\n    return items[-1]"),
    ("Find a circle's area.", "", "import math\n\ndef area(r):\n    return math.pi * r**2"),
    ("Test whether n is even.", "", "def even(n):\n    return n % 2 == 0"),
    ("Count words.", "", "def count(s):\n    words = s.split()\n    return len(words)"),
    ("Greet someone by name.", "", 'def greet(name):\n    print("Hello,", name)'),
]
TALKS = [
    ("Mia: Lunch at one?\nRaj: Sure, see you there.", "", "Mia and Raj will meet for lunch."),
    ("Leo: I lost my pass.\nEva: Try the desk.\nLeo: OK!", "", "Leo will ask for his pass."),
    ("Sam: Is the bus late?\nKim: Yes, by 10 min.", "", "The bus is ten minutes late."),
    ("Ana: We need milk.\nBo: On it.\nAna: And rice.", "", "Bo will buy milk, and rice too."),
    ("Ivy: I got the job!\nMax: Well done :)", "", "Ivy has a new job. Max is glad."),
    ("Noor: Film tonight?\nGus: Can't, sorry.", "", "Gus turns Noor down."),
]
TAGGED = [
    ("Lena flew from Oslo to Rome.", "", "Lena (person), Oslo (place), Rome (place)"),
    ("Shares in Norvik Ltd. fell 4%.", "", "Norvik Ltd. (company)"),
    ("It rained all week.", "", "none"),
    ("Did Omar ever visit Quito?", "", "Omar (person), Quito (place)"),
    ("Brightwell hired Jo Park in May.", "", "Brightwell (company), Jo Park (person)"),
    ("The road to Lake Como is shut.", "", "Lake Como (place)"),
]
PLAIN = ["", "", "<s>", "<|endoftext|>", "Here are a few solved cases, then a new one.\n\n"]
START = ["", "<s>", "<|begin_of_text|>"]
OPEN = [*ALL, FACTS, GERMAN, CODE]

# Each is an example, a separator, the pools that fit it, and what may stand above the examples.
# $x is the input, $z the second input, $a to $d the options, $y the label and $n the number.
STYLES = {
    # Evaluation harnesses.
    "anli": ("$x\nQuestion: $z True, False, or Neither?\nAnswer: $y", "\n\n", [PAIRS], START),
    "ceval": (
        "$x\nA. $a\nB. $b\nC. $c\nD. $d\n答案\uff1a$y",
        "\n\n",
        [CHOICES],
        ["下面是几道单选题\uff0c请写出正确选项的字母。\n\n"],
    ),
    "big-bench choices": (
        "Q: $x\n  choice: $a\n  choice: $b\n  choice: $c\n  choice: $d\nA: $y",
        "\n\n",
        [[(x, z, z.split("|")["ABCD".index(y)]) for x, z, y in CHOICES]],
        PLAIN,
    ),
    "inline choices": (
        "Question: $x Answer Choices: (A) $a (B) $b (C) $c (D) $d\nCorrect letter: $y",
        "\n\n",
        [CHOICES],
        PLAIN,
    ),
    "retrieval": (
        "Document [1] (Title: Notes) $x\n\nQuery: $z\nShort answer: $y",
        "\n\n\n",
        [[(z, x, y) for x, z, y in FACTS], PASSAGES],
        ["", "Use only the search result to reply. A few words will do.\n\n"],
    ),
    "tl;dr": ("CONVERSATION:\n$x\nTL;DR: $y", "\n\n", [TALKS], START),
    "language codes": ("<en> $x <de> $y", " </s> ", [GERMAN], ["", "<s> "]),
    "reasoning fields": (
        "QUESTION $n: $x\nCLUE: $z\nWORKED SOLUTION:\n$y",
        "\n\n==========\n\n",
        [WORKED],
        ["", "Solve each question.\nShow your steps, and end with the result.\n\n"],
    ),
    # Instruction-tuning collections.
    "t5 prefix": ("mnli premise: $x hypothesis: $z target: $y", "\n", [PAIRS], ["", "<pad>"]),
    "p3 suppose": (
        'Suppose that "$x" Does it follow that "$z" True, False or Neither? $y',
        "\n\n",
        [PAIRS],
        PLAIN,
    ),
    "flan in and out": ("IN: Put this into German: $x\n\nOUT: $y", "\n\n", [GERMAN], START),
    "flan student": (
        "Teacher: Please name the entities in this sentence: $x\nStudent: $y",
        "\n\n",
        [TAGGED],
        ["", "Detailed instructions: List each person, place and company. If none, say so.\n"],
    ),
    "self-instruct": (
        "$n. Instruction: $x\n$n. Input:\n<noinput>\n$n. Output:\n$y",
        "\n###\n",
        [WORKED, CODE, FACTS],
        ["", "Below is a list of tasks. Fill in the missing output.\n\n###\n"],
    ),
    "fine-tuning stop": ("$x\n\n###\n\n $y END", "\n\n", [SENTENCES, REVIEWS, FACTS], [""]),
    # Papers on in-context learning.
    "verbalizer": (
        "$x All in all, it was $y.",
        "\n",
        [[(x, z, "great" if y == "positive" else "terrible") for x, z, y in REVIEWS]],
        START,
    ),
    "bare lines": ("$x\n$y", "\n\n\n", [REVIEWS, SENTENCES, FACTS], START),
    "relation": ("The capital of $x is $y", "\n", [CAPITALS], START),
    "double arrow": (
        "$x => $y",
        "\n",
        [GERMAN],
        ["English to German:\n", "<|endoftext|>Give the German for each line:\n\n"],
    ),
    "analogy": ("$x is to $y", ", as ", [CAPITALS, WORDS], START),
    "symbol tuning": (
        "X = $x\nY = $y",
        "\n\n",
        [[(x, z, "foo" if y == "positive" else "bar") for x, z, y in REVIEWS], NUMBERS],
        PLAIN,
    ),
    "react": (
        "Question: $x\nAction 1: Search[the question]\nObservation 1: $z\nAction 2: Finish[$y]",
        "\n\n",
        [FACTS],
        ["", "You have two actions:\n(1) Search[text] looks it up.\n(2) Finish[text] replies.\n\n"],
    ),
    "program-aided": ("Q: $x\n\n# solution in Python:\n\n$y", "\n\n\n\n", [CODE], START),
    # Chat markup.
    "harmony": (
        "<|start|>user<|message|>$x<|end|><|start|>assistant<|channel|>final<|message|>$y<|end|>",
        "",
        OPEN,
        ["", "<|start|>system<|message|>Answer plainly.\nReasoning: low<|end|>"],
    ),
    "deepseek": (
        "<\uff5cUser\uff5c>$x<\uff5cAssistant\uff5c>$y<\uff5cend▁of▁sentence\uff5c>",
        "",
        OPEN,
        ["<\uff5cbegin▁of▁sentence\uff5c>", "<\uff5cbegin▁of▁sentence\uff5c>Reply briefly."],
    ),
    "command r": (
        "<|START_OF_TURN_TOKEN|><|USER_TOKEN|>$x<|END_OF_TURN_TOKEN|>"
        "<|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|>$y<|END_OF_TURN_TOKEN|>",
        "",
        OPEN,
        ["<BOS_TOKEN>"],
    ),
    "chatglm": ("[Round $n]\n\n问\uff1a$x\n\n答\uff1a$y", "\n\n", OPEN, ["", "[gMASK]sop "]),
    "messages": (
        '  {"role": "user", "content": "$x"},\n  {"role": "assistant", "content": "$y"}',
        ",\n",
        [*LINES, FACTS, GERMAN],
        ["[\n", 'messages = [\n  {"role": "system", "content": "Be exact."},\n'],
    ),
    "transcript": (
        "> **Interviewer**: $x\n>\n> **Expert**: $y",
        "\n\n",
        [FACTS],
        ["", "# An evening with a quiz champion\n\n*Lightly edited for length.*\n\n"],
    ),
    # Document markup.
    "html list": (
        "  <dt>$x</dt>\n  <dd>$y</dd>",
        "\n",
        [*LINES, CAPITALS, FACTS],
        ["<dl>\n", '<h2>Reference</h2>\n<dl class="pairs">\n'],
    ),
    "latex": (
        "\\begin{exercise}\n$x\n\\end{exercise}\n\\begin{solution}\n$y\n\\end{solution}",
        "\n\n",
        [WORKED, FACTS],
        ["", "\\section*{Practice}\n\n"],
    ),
    "markdown sections": (
        "## Case $n\n\n**Text**\n\n$x\n\n**Summary**\n\n$y",
        "\n\n",
        [TALKS],
        ["", "# Task\n\nSum up each chat in a line.\n\n# Cases\n\n"],
    ),
    "spanish": (
        "--- Ejemplo $n ---\nTexto: $x\nEtiqueta: $y",
        "\n\n",
        [SENTENCES, REVIEWS],
        ["", "Asigna una etiqueta a cada texto.\n\n"],
    ),
    # Code.
    "sql": (
        "/* Question: $x */\n/* Schema: $z */\n$y",
        "\n\n",
        [SQL],
        ["", "-- SQLite. Write one query for each question.\n\n"],
    ),
    "ipython": ("In [$n]: lookup('$x')\nOut[$n]: '$y'", "\n\n", [WORDS, CAPITALS, FACTS], [""]),
    "shell": ('$$ calc "$x"\n$y', "\n", [NUMBERS], ["", "```console\n"]),
    "constructors": (
        '    Example(\n        text="$x",\n        label="$y",\n    ),',
        "\n",
        [SENTENCES, REVIEWS, TAGGED],
        ["EXAMPLES = [\n", "from data import Example\n\nshots = [\n"],
    ),
    # Data formats.
    "python dict": (
        '    "$x": "$y",',
        "\n",
        [WORDS, CAPITALS, GERMAN],
        ["table = {\n", "# Keys and what they map to\nMAPPING = {\n"],
    ),
    "jsonl with ids": (
        '{"idx": $n, "sentence1": "$x", "sentence2": "$z", "gold_label": "$y"}',
        "\n",
        [PAIRS],
        START,
    ),
    "quoted csv": (
        '$n,"$x","$y"',
        "\n",
        [SENTENCES, REVIEWS, TAGGED],
        ["id,text,annotation\n", "File: train.csv\n\nid,text,annotation\n"],
    ),
    "structured output": (
        "Sentence #$n: $x\nEntities (JSON): $y",
        "\n\n",
        [[(x, z, json.dumps({"names": re.findall(r"(\w[^,]*) \(", y)})) for x, z, y in TAGGED]],
        ["", 'Extract the names.\nOutput format: {"names": [...]}\n\n'],
    ),
}


def drawn(seed):
    return drawn_from(STYLES, seed, unspaced=0.7)
