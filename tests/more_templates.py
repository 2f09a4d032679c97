"""Seeded few-shot prompts with model-written contents, in formats that people really use."""

import random
from string import Template

# Each row is an input, a second input for the styles that have one, and a label.
WORDS = [
    ("shallow", "adjective", "deep"),
    ("give up", "phrasal verb", "keep going"),
    ("früh", "German adverb", "spät"),
    ("well-known", "compound", "obscure"),
    ("тихий", "Russian adjective", "громкий"),
    ("North", "compass point", "South"),
    ("重い", "Japanese adjective", "軽い"),
    ("borrow", "verb", "lend"),
]
SENTENCES = [
    ("My card was charged twice, wasn't it?", "sent by email", "billing"),
    ("The app freezes on launch (v2.4, Android).", "from the web form", "bug report"),
    ("Please add a dark mode; my eyes hurt!", "store review", "feature request"),
    ("Order #5512 still says “packed”. Any news?", "live chat", "shipping"),
    ("One more thing: I was promised 15% off.", "phone call", "billing"),
    ("I can't log in... the code never arrives.", "text message", "account access"),
    ("Thanks, Dr. Osei got her parcel today.", "reply to a survey", "other"),
]
NUMBERS = [
    ("48 + 37", "carry the one", "85"),
    ("12 * (5 - 2)", "brackets first", "36"),
    ("7 / 4", "give a decimal", "1.75"),
    ("19 - 64", "mind the sign", "-45"),
    ("2^10", "keep doubling", "1024"),
    ("30% of 250", "find a tenth first", "75"),
    ("1/2 + 1/3", "use sixths", "5/6"),
    ("0.6 * 60", "shift the point", "36"),
]
PASSAGES = [
    ("Hi Ines,\n\nFriday's review is now at 3 pm.\n\nBest,\nTom", "What changed?", "A time"),
    ("The ferry stayed in port.\n\nGusts reached 90 km/h.", "Why the delay?", "High winds"),
    ("You will need:\n- two eggs\n- flour\n\nWhisk, then fry.", "What is made?", "Pancakes"),
    ("The library shuts in May.\n\nIts roof leaks, staff say.", "What needs work?", "The roof"),
    ("Bees dance.\nOthers watch.\n\nThen all fly to the clover.", "Who signals?", "Honeybees"),
    ("Flat to let, two rooms.\n\nNo pets.\n\nCall after six.", "What is offered?", "A flat"),
]
WORKED = [
    ("Pens cost $3. What do 4 cost?", "Multiply.", "Each is $3.\n4 * 3 = 12\nThey cost $12."),
    ("Ali has 20 figs and eats 6. How many remain?", "Subtract.", "20 - 6 = 14\n#### 14"),
    ("What is half of 18, plus 2?", "Take two steps.", "1. Halve 18: 9.\n2. Add 2: 11.\nSo, 11."),
    ("Was 1900 a leap year?", "It ends a century.", "400 must divide it.\n\nIt does not, so no."),
    ("How many minutes are in 2.5 hours?", "Convert.", "An hour has 60.\nThat makes 150."),
    ("Which is more, 3/4 or 2/3?", "Use twelfths.", "3/4 = 9/12\n2/3 = 8/12\n\nThus 3/4."),
]
SHORT = [WORDS, NUMBERS]
LINES = [*SHORT, SENTENCES]
ALL = [*LINES, PASSAGES, WORKED]
TASKS = [
    "",
    "",
    "Follow the pattern of the examples below.\n\n",
    "You are a careful assistant.\nRules:\n- Be brief.\n- Keep to the format.\n\n",
    "Task: complete the last item.\n\nHere are some examples:\n\n",
    "<bos>",
]


def style(example, separator, pools, above=TASKS):
    """In an example, $x is the input, $z the second input, $y the label and $n the number."""
    return example, separator, pools, above


STYLES = {
    "harness passage": style("Passage: $x\nQuestion: $z\nAnswer: $y", "\n\n", [PASSAGES]),
    "harness hint": style("Problem:\n$x\n\nHint:\n$z\n\nSolution:\n$y", "\n\n", [NUMBERS, WORKED]),
    "example blocks": style("Example $n\nPrompt: $x\nCompletion: $y", "\n\n", ALL),
    "alpaca": style(
        "### Instruction:\n$x\n\n### Input:\n$z\n\n### Response:\n$y",
        "\n\n",
        ALL,
        ["", "Below are instructions, each with some context. Respond to each.\n\n"],
    ),
    "llama 2": style("<s>[INST] $x [/INST] $y </s>", "", ALL, [""]),
    "llama 3": style(
        "<|start_header_id|>user<|end_header_id|>\n\n$x<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\n$y<|eot_id|>",
        "",
        ALL,
        ["<|begin_of_text|>"],
    ),
    "chatml with system": style(
        "<|im_start|>user\n$x<|im_end|>\n<|im_start|>assistant\n$y<|im_end|>",
        "\n",
        ALL,
        ["<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"],
    ),
    "vicuna": style("USER: $x ASSISTANT: $y</s>", "", ALL, ["A user talks to an assistant. "]),
    "csv": style("$x,$y", "\n", SHORT, ["", "item,result\n"]),
    "tsv": style("$x\t$z\t$y", "\n", LINES, ["", "item\tnote\ttarget\n"]),
    "markdown table": style("| $x | $y |", "\n", LINES, ["| Item | Result |\n| --- | --- |\n"]),
    "json array": style(
        '  {\n    "prompt": "$x",\n    "note": "$z",\n    "target": "$y"\n  }',
        ",\n",
        LINES,
        ["[\n", "Complete the last record.\n\n```json\n[\n"],
    ),
    "yaml": style('- query: "$x"\n  result: "$y"', "\n", LINES, ["", "examples:\n", "---\n"]),
    "toml": style('[[case]]\ngiven = "$x"\nexpected = "$y"', "\n\n", LINES, ["", "# Cases\n\n"]),
    "nested xml": style(
        '<example id="$n">\n  <request>$x</request>\n  <reply>$y</reply>\n</example>',
        "\n",
        ALL,
        ["<examples>\n", "Reply as in these examples.\n\n<examples>\n"],
    ),
    "bullets": style("* $x → $y", "\n", LINES),
    "numbered list": style("$n. $x\n   Result: $y", "\n", LINES),
    "equations on one line": style("$x = $y", "; ", [NUMBERS], ["", "Work these out. "]),
    "pairs on one line": style("$x:$y", ", ", [WORDS], ["", "Give the opposites. "]),
    "opposite of": style('The opposite of "$x" is "$y".', " ", [WORDS]),
    "customer wrote": style('A customer wrote, "$x" We filed it under $y.', "\n", [SENTENCES]),
    "triple quotes": style('Document: """\n$x\n"""\nResponse: $y', "\n##\n", ALL),
    "doctest": style('>>> solve("$x")\n"$y"', "\n", LINES, ["", ">>> from demo import solve\n"]),
    "asserts": style('assert predict("$x") == "$y"', "\n", LINES, ["", "# Expected results\n"]),
    "japanese": style("【入力】$x\n【出力】$y", "\n\n", ALL, ["", "例にならって答えよ。\n\n"]),
    "chinese": style("题目\uff1a$x\n解答\uff1a$y", "\n\n", ALL, ["", "请参照示例作答。\n"]),
    "russian": style("Задание №$n. $x\nОтвет — $y", "\n\n", ALL, ["", "Дополните список.\n\n"]),
    "french": style("Énoncé : « $x »\nRéponse : « $y »", "\n\n", ALL, ["", "Exemples :\n\n"]),
}


def drawn_from(styles, seed, unspaced=0.5, line_ends=()):
    """A style's name, a prompt in that style, its examples and its query.

    The share `unspaced` of prompts leave the space before the last label to the model.
    """
    draw = random.Random(seed)
    name = list(styles)[seed % len(styles)]
    example, separator, pools, above, *before_query = styles[name]
    rows = draw.sample(draw.choice(pools), draw.randint(3, 6))
    opened = "".join(before_query) + example.partition("$y")[0]
    if draw.random() < unspaced:
        opened = opened.rstrip(" ")
    end = draw.choice(line_ends) if line_ends else "\n"
    separator, example, opened = (s.replace("\n", end) for s in (separator, example, opened))
    written = [
        Template(example if n < len(rows) else opened).substitute(
            dict(zip("abcd", z.split("|"), strict=False)), x=x, z=z, y=y, n=n
        )
        for n, (x, z, y) in enumerate(rows, 1)
    ]
    prompt = draw.choice(above) + separator.join(written)
    return name, prompt, [(x, y) for x, _, y in rows[:-1]], rows[-1][0]


def drawn(seed):
    return drawn_from(STYLES, seed)
