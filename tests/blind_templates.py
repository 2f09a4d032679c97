"""Seeded few-shot prompts with model-written contents; these kinds were held out."""

import json

from held_out_templates import CHOICES
from more_templates import NUMBERS, PASSAGES, SENTENCES, WORDS, WORKED, drawn_from
from unseen_templates import CAPITALS, CODE, FACTS, GERMAN, PAIRS, REVIEWS, SQL, TAGGED, TALKS

# Each row is an input, a second input (or several, split by bars), and a label.
CAUSES = [
    ("The pipes burst", "because|it froze overnight.|the tap was new.", "it froze overnight."),
    ("I missed the bus", "so|I got in early.|I walked to work.", "I walked to work."),
    ("The baby woke up", "because|a door slammed.|it was quiet.", "a door slammed."),
    ("Tia watered the fern", "so|it perked up.|it caught fire.", "it perked up."),
    ("The crowd cheered", "because|the lift broke.|their team won.", "their team won."),
    ("He forgot his coat", "so|he was too warm.|he got soaked.", "he got soaked."),
]
SENSES = [
    ("We sat on the bank.", "The bank shuts at five.|bank", "no"),
    ("Light the candle, please.", "They light a fire each night.|light", "yes"),
    ("A bat flew out of the barn.", "He swung the bat.|bat", "no"),
    ("She runs a bakery.", "Who runs this hotel?|runs", "yes"),
    ("The spring has snapped.", "Lambs are born in spring.|spring", "no"),
    ("I lost my key.", "This key opens the shed.|key", "yes"),
]
NEWS = [
    ("Rovers win cup on penalties", "The keeper saved twice (once with a foot).", "Sports"),
    ("Oil slips below $70", "Traders blamed weak demand.", "Business"),
    ("Probe finds ice on moon", "The data took 3 years to arrive.", "Sci/Tech"),
    ("Border talks resume", "Envoys met on Monday. No deal is near.", "World"),
    ("Retailer cuts 400 jobs", "Sales fell 8%, the firm said.", "Business"),
    ("Marathon record falls", "A newcomer took 12 seconds off it.", "Sports"),
]
MISTAKES = [
    ("She don't like olives.", "", "She doesn't like olives."),
    ("me and him goes there alot", "", "He and I go there a lot."),
    ("Where you are going?", "", "Where are you going?"),
    ("Its cold, take you're hat.", "", "It's cold; take your hat."),
    ("I have seen it yesterday.", "", "I saw it yesterday."),
    ("We need more informations", "", "We need more information."),
]
DATES = [
    *(("March 4, 2021", "", "2021-03-04"), ("31 Dec 1999", "", "1999-12-31")),
    *(("7/19/2008", "", "2008-07-19"), ("1st of May 2015", "", "2015-05-01")),
    *(("Oct. 9 1987", "", "1987-10-09"), ("23.06.2024", "", "2024-06-23")),
]
# Two steps and a result.
SUMS = [
    ("Jo has 3 bags of 6 plums and eats 4. How many are left?", "3 * 6 = 18|18 - 4 = 14", "14"),
    ("A $40 coat is 25% off. What does it cost?", "40 / 4 = 10|40 - 10 = 30", "30"),
    ("Five vans hold 8 each. 33 people get in. How many seats are free?", "5*8=40|40-33=7", "7"),
    ("Ed reads 12 pages a day. How many in two weeks?", "2 * 7 = 14|14 * 12 = 168", "168"),
    ("What is the mean of 9 and 15?", "9 + 15 = 24|24 / 2 = 12", "12"),
    ("A yard is 7 m by 4 m. How long is its fence?", "7 + 4 = 11|2 * 11 = 22", "22"),
]
BODIES = [
    ("Return the larger of a and b.", "larger(a, b)", "if a > b:\n        return a\n    return b"),
    ("Reverse a string.", "reverse(s)", "return s[::-1]"),
    ("Average a list.", "mean(xs)", "total = sum(xs)\n    return total / len(xs)"),
    ("Check for an empty list.", "is_empty(xs)", "return not xs"),
    ("Drop repeats, and sort.", "unique(xs)", "return sorted(set(xs))"),
    ("Convert km to metres.", "metres(km)", "return km * 1000"),
]
COMMANDS = [
    ("list all files, even hidden ones", "", "ls -la"),
    ("count the lines in notes.txt", "", "wc -l notes.txt"),
    ("find every PDF under here", "", "find . -name '*.pdf'"),
    ("how full is my disk?", "", "df -h"),
    ("show the 3 newest files", "", "ls -t | head -n 3"),
    ("unpack site.tar.gz", "", "tar -xzf site.tar.gz"),
]
DIFFS = [
    ("-TIMEOUT = 5\n+TIMEOUT = 30", "config.py", "Raise the timeout to 30 seconds"),
    ("-Instal it first.\n+Install it first.", "README.md", "Fix a typo in the README"),
    ("-import os\n import sys", "cli.py", "Remove an unused import"),
    (" *.pyc\n+build/", ".gitignore", "Ignore the build folder"),
    ("-    return a - b\n+    return a + b", "calc.py", "Fix the sign in add()"),
    ("-1.4.0\n+1.4.1", "VERSION", "Bump version to 1.4.1"),
]
CHINESE = [
    *(("物流很快，包装也好。", "", "正面"), ("用了两天就坏了", "", "负面")),
    *(("味道不错，下次还来！", "", "正面"), ("客服一直不回消息。", "", "负面")),
    *(("这个价格还要什么？值！", "", "正面"), ("房间太吵，一夜没睡。", "", "负面")),
]
JAPANESE = [
    *(("日本で一番高い山は？", "", "富士山"), ("一年は何か月ですか？", "", "12か月")),
    *(("フランスの首都はどこ？", "", "パリ"), ("水の化学式は？", "", "H2O")),
    *(("日本最大の湖は何ですか？", "", "琵琶湖"), ("春の次の季節は？", "", "夏")),
]
PORTUGUESE = [
    *(("Chegou antes do prazo, adorei!", "", "positiva"), ("Veio quebrado.", "", "negativa")),
    *(("Ótimo preço. Recomendo.", "", "positiva"), ("não funciona, que raiva", "", "negativa")),
    *(("Cadê o meu pedido?", "", "negativa"), ("Muito confortável", "", "positiva")),
]


def relabelled(pool, label):
    """The pool with each label filled into `label`, where {0}, {1}... are the second inputs."""
    return [(x, z, label.format(*z.split("|"), y=y)) for x, z, y in pool]


def mapped(pool, **labels):
    return [(x, z, labels[y]) for x, z, y in pool]


SPELLED = [(x, z, z.split("|")["ABCD".index(y)]) for x, z, y in CHOICES]
ONE_LINE = [SENTENCES, REVIEWS, FACTS, GERMAN, MISTAKES]
CHAT = [*ONE_LINE, WORKED, CODE, TALKS]
START = ["", "", "<s>", "<bos>", "<|begin_of_text|>", "<|endoftext|>"]

# Each is an example, a separator, the pools that fit it, what may stand above the examples and,
# for some, what stands before the query.
# $x is the input, $z the second input, $a to $d its parts, $y the label and $n the number.
STYLES = {
    # Evaluation harnesses.
    "wic": (
        "Sentence 1: $x\nSentence 2: $a\nQuestion: Is the word '$b' used in the same way in the "
        "two sentences above?\nAnswer: $y",
        "\n\n",
        [SENSES],
        START,
    ),
    "bare pair": (
        "$x\n$z\nTrue, false or neither? ==> $y",
        "\n\n",
        [PAIRS],
        START,
    ),
    "mmlu-pro": (
        "Question:\n$x\nOptions:\nA. $a\nB. $b\nC. $c\nD. $d\nAnswer: Let's think step by step. $y",
        "\n\n",
        [
            [
                (x, z, f'Only "{text.rstrip(".")}" fits. The answer is ({y}).')
                for (x, z, y), (_, _, text) in zip(CHOICES, SPELLED, strict=True)
            ]
        ],
        ['These are exam questions. Reason, then finish with "The answer is (X)".\n\n'],
    ),
    "best answer": (
        "Given the following question and four candidate answers (A, B, C and D), choose the "
        "best answer.\nQuestion: $x\nA. $a\nB. $b\nC. $c\nD. $d\n"
        'Your response should end with "The best answer is [letter]".\nThe best answer is $y.',
        "\n\n",
        [CHOICES],
        START,
    ),
    "belebele": (
        "P: $x\nQ: Which section does this belong in?\nA: World\nB: Sports\nC: Business\n"
        "D: Sci/Tech\nAnswer: $y",
        "\n\n",
        [[(f"{x}. {z}", z, "ABCD"[("Wo", "Sp", "Bu", "Sc").index(y[:2])]) for x, z, y in NEWS]],
        START,
    ),
    "unifiedqa": (
        "$x \\n (a) $a (b) $b (c) $c (d) $d\n$y",
        "\n\n",
        [SPELLED],
        ["", "<s>"],
    ),
    "reading with rules": (
        "Article:\n$x\n\nAnswer the question in a word or two.\nQ: $z\nA: $y",
        "\n\n=====\n\n",
        [PASSAGES],
        ["", "Reading comprehension answer key\n\n=====\n\n"],
    ),
    "unscramble": (
        "Please unscramble the letters into a word, and write that word:\n$x = $y",
        "\n\n",
        [
            [
                (w[2:] + w[:2], "", w)
                for w in ("garden", "pencil", "market", "blanket", "river", "window")
            ]
        ],
        START,
    ),
    "judge": (
        "[Question]\n$x\n\n[The Start of the Answer]\n$z\n[The End of the Answer]\n\n"
        "Rating: [[$y]]",
        "\n\n",
        [
            [
                (x, "I am not sure.", str(n // 2 + 1)) if n % 2 else (x, z, str(10 - n // 2))
                for n, (x, z, _) in enumerate(FACTS)
            ]
        ],
        ["[System]\nAct as a fair judge. Rate each answer from 1 to 10.\n\n"],
    ),
    "query likelihood": (
        "Example $n:\nDocument: $x\nRelevant Query: $y",
        "\n\n",
        [[(z, "", x) for x, z, _ in FACTS], [(x, "", z) for x, z, _ in PASSAGES]],
        START,
    ),
    # PromptSource, FLAN and BIG-bench.
    "copa": (
        "$x $a...\n\nHelp me pick the more plausible option:\n- $b\n- $c\n\n$y",
        "\n\n\n",
        [CAUSES],
        ["", "<s>"],
    ),
    "ag news": (
        "$x - $z \nIs this a piece of news about world politics, sports, business, or science "
        "and technology? \n$y",
        "\n\n",
        [NEWS],
        START,
    ),
    "stars": (
        "Review text:\n$x\n===\nOn a scale of 1 to 5, I would give this $y",
        "\n\n",
        [mapped(REVIEWS, positive="5", negative="1")],
        START,
    ),
    "promptsource target": (
        "Sum up the following dialogue:\n$x ||| $y",
        "\n\n",
        [TALKS],
        ["", "<s>"],
    ),
    "flan numbered options": (
        'Problem: If "$x", can we conclude that "$z"?\nSelect from:\n[i] True;\n[ii] False;\n'
        "[iii] Neither;\n****\nAnswer: $y",
        "\n\n\n",
        [PAIRS],
        ["", "<s>"],
    ),
    "flan task examples": (
        "[EX Q]: Question: $z\nPassage: $x\n[EX A]: $y",
        "\n\n",
        [[(z, x, y) for x, z, y in FACTS]],
        ["You are given a question and a passage. Copy the span that answers it.\n\n"],
    ),
    "flan language last": (
        '"$x" How is this said in German?\n++++++++++\n$y',
        "\n\n",
        [GERMAN],
        START,
    ),
    "concepts": (
        "Concepts: $x\n\nWrite a sentence that includes all these words.\n\nSentence: $y",
        "\n\n",
        [
            [
                (f"['{a}', '{b}', '{c}']", "", f"The {a} {b}s the {c}.")
                for a, b, c in (
                    *(("dog", "chase", "ball"), ("cook", "stir", "soup"), ("girl", "ride", "bike")),
                    *(("goat", "climb", "hill"), ("man", "paint", "door"), ("cat", "lick", "paw")),
                )
            ]
        ],
        START,
    ),
    "big-bench wrapped": (
        "\nContext: $x\nClaim: $z\nRelation (True/False/Neither):\n$y",
        "\n",
        [PAIRS],
        ["Decide how each claim relates to its context.\n"],
    ),
    # Prompting guides.
    "generation": (
        "Sentiment: $z\nTopic: $x\nWrite a headline:\n$y",
        "\n--\n",
        [
            [
                (topic, mood, x)
                for (x, _, _), topic, mood in zip(
                    NEWS,
                    ("football", "oil prices", "space", "diplomacy", "retail", "running"),
                    ("upbeat", "gloomy", "upbeat", "neutral", "gloomy", "upbeat"),
                    strict=True,
                )
            ]
        ],
        ["", "This program writes a headline for a mood and a topic.\n\n"],
    ),
    "new words": (
        'A "$x" is $z. An example of a sentence that uses the word $x is:\n$y',
        "\n\n",
        [
            [
                ("florp", "a soft hat", "My florp blew into the canal."),
                ("zindle", "a tiny ladder", "She climbed a zindle to reach the jam."),
                ("marnook", "a shy river bird", "We waited hours, but no marnook came."),
                ("tobble", "a kind of dumpling", "Who ate the last tobble?"),
                ("quisset", "a short nap", "After lunch I had a quisset."),
                ("dravel", "a muddy path", "Keep off the dravel in those shoes!"),
            ]
        ],
        START,
    ),
    "delimited input": (
        "Classify the ticket between the hashes.\n####$x####\nCategory: $y",
        "\n\n",
        [SENTENCES],
        ["", "You are a support triage bot.\n\n"],
    ),
    "tag and plain answer": (
        "<email>\n$x\n</email>\nClassification: $y",
        "\n\n",
        [SENTENCES],
        [
            "Sort each email into one of these:\n<categories>\nbilling\nbug report\n"
            "feature request\nshipping\naccount access\nother\n</categories>\n\n"
        ],
    ),
    "sectioned system prompt": (
        'User says: "$x"\nYou reply: $y',
        "\n\n",
        [MISTAKES],
        [
            "ROLE: Copy editor\nGOAL: Fix the grammar.\n\nGUIDELINES:\n1. Keep the meaning.\n"
            "2. Do not explain.\n\nEXAMPLES:\n\n"
        ],
        "END OF EXAMPLES\n\n",
    ),
    "list output": (
        "Text: $x\nNames found:\n$y",
        "\n\n",
        [[(x, z, "- " + y.replace(", ", "\n- ")) for x, z, y in TAGGED]],
        ["", "List the people, places and companies, one per line.\n\n"],
    ),
    "several outputs": (
        "Ticket: $x\n\nExtracted fields:\n$y",
        "\n\n-----\n\n",
        [
            [
                (x, z, f"topic: {y}\nurgent: {'yes' if y in ('billing', 'bug report') else 'no'}")
                for x, z, y in SENTENCES
            ]
        ],
        ["", "For each ticket, fill in the topic and say whether it is urgent.\n\n"],
    ),
    "rewrite in braces": (
        "Here is some text: {$x}. Here is a rewrite of the text, which is more correct: {$y}",
        "\n",
        [MISTAKES],
        START,
    ),
    "graphrag": (
        "Example $n:\n\nEntity_types: [person, place, company]\nText:\n$x\n"
        "################\nOutput:\n$y",
        "\n#############################\n",
        [TAGGED],
        ["-Goal-\nFind all entities of the given types.\n\n######\n-Examples-\n######\n"],
    ),
    # Chat templates.
    "granite": (
        "<|start_of_role|>user<|end_of_role|>$x<|end_of_text|>\n"
        "<|start_of_role|>assistant<|end_of_role|>$y<|end_of_text|>",
        "\n",
        CHAT,
        ["", "<|start_of_role|>system<|end_of_role|>You are a concise helper.<|end_of_text|>\n"],
    ),
    "qwen without thinking": (
        "<|im_start|>user\n$x /no_think<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\n$y<|im_end|>",
        "\n",
        CHAT,
        ["", "<|im_start|>system\nFollow the earlier replies.<|im_end|>\n"],
    ),
    "exaone": (
        "[|user|]$x\n[|assistant|]$y[|endofturn|]",
        "\n",
        CHAT,
        ["[|system|][|endofturn|]\n", "[|system|]Give short answers.[|endofturn|]\n"],
    ),
    "nemotron": (
        "<extra_id_1>User\n$x\n<extra_id_1>Assistant\n$y",
        "\n",
        CHAT,
        ["<extra_id_0>System\n\n", "<extra_id_0>System\nBe accurate.\n\n"],
    ),
    "glm 4": (
        "<|user|>\n$x<|assistant|>\n$y",
        "",
        CHAT,
        ["[gMASK]<sop>", "[gMASK]<sop><|system|>\nAnswer directly."],
    ),
    "character card": (
        "<START>\n{{user}}: $x\n{{char}}: $y",
        "\n",
        [relabelled(FACTS, "*adjusts glasses* That would be {y}, dear.")],
        ["{{char}}'s Persona: A kindly librarian who loves trivia.\n", ""],
    ),
    "fields in turns": (
        "<|start_header_id|>user<|end_header_id|>\n\n[[ ## question ## ]]\n$x<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\n[[ ## answer ## ]]\n$y\n\n"
        "[[ ## completed ## ]]<|eot_id|>",
        "",
        [FACTS, NUMBERS, WORKED],
        [
            "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\n"
            "Your input field is `question`. Your output field is `answer`.<|eot_id|>"
        ],
    ),
    # Chain of thought.
    "calculator notes": (
        "Question: $x\nLet's work it out\n$y",
        "\n\n",
        [relabelled(SUMS, "First we get <<{0}>>.\nThen we get <<{1}>>.\nThe answer is {y}")],
        START,
    ),
    "self-ask": (
        "Question: $x\nAre follow up questions needed here: $y",
        "\n\n",
        [
            relabelled(
                FACTS,
                "Yes.\nFollow up: What do the sources say?\nIntermediate answer: {0}\n"
                "So the final answer is: {y}",
            )
        ],
        START,
    ),
    "scratchpad": (
        "Input:\n$x\nTarget:\n$y",
        "\n\n",
        [relabelled(SUMS, "<scratch>\n{0}\n{1}\n</scratch>\n{y}")],
        START,
    ),
    "numbered steps": (
        "**Problem $n.** $x\n\n*Solution.*\n$y",
        "\n\n",
        [relabelled(SUMS, "Step 1: {0}\nStep 2: {1}\nTherefore the answer is **{y}**.")],
        ["", "Solve the last problem. Number your steps.\n\n"],
    ),
    "verifier": (
        "Problem: $x\nStudent's working:\n  (1) $a\n  (2) $b\nIs the working correct (yes/no)? $y",
        "\n\n",
        [[(x, z + "0" * (n % 2), ("yes", "no")[n % 2]) for n, (x, z, _) in enumerate(SUMS)]],
        ["", "You are marking homework.\n\n"],
    ),
    # Code.
    "docstrings": (
        'def $z:\n    """$x"""\n    $y',
        "\n\n\n",
        [BODIES],
        ["", "# utils.py\n\n", "<file_sep>helpers.py\n"],
    ),
    "schema comments": (
        "### SQLite tables, with their columns:\n#\n# $z\n#\n### $x\n$y",
        "\n\n",
        [SQL],
        START,
    ),
    "commit messages": (
        "```diff\n--- a/$z\n+++ b/$z\n$x\n```\nCommit message: $y",
        "\n\n",
        [DIFFS],
        ["", "Write a one-line commit message for each change.\n\n"],
    ),
    "shell helper": (
        "# $x\nuser@box:~$$ $y",
        "\n\n",
        [COMMANDS],
        ["", "Each comment is followed by the command that does it.\n\n"],
    ),
    "go table": (
        '\t\t{name: "case $n", in: "$x", want: "$y"},',
        "\n",
        [DATES, CAPITALS, WORDS],
        ["func TestConvert(t *testing.T) {\n\ttests := []struct{ name, in, want string }{\n"],
    ),
    "switch": (
        '    case "$x":\n      return "$y";',
        "\n",
        [CAPITALS, WORDS, GERMAN],
        ["function lookup(key) {\n  switch (key) {\n"],
    ),
    # Data formats.
    "chat jsonl": (
        '{"conversations": [{"from": "human", "value": "$x"}, {"from": "gpt", "value": "$y"}]}',
        "\n",
        ONE_LINE,
        ["", "<s>"],
    ),
    "gettext": (
        '#: src/app.c:${n}4\nmsgid "$x"\nmsgstr "$y"',
        "\n\n",
        [GERMAN],
        ["", "# German translations.\n# Keep the punctuation.\n\n"],
    ),
    "tool calls": (
        "Request: $x\nFunction call: $y",
        "\n\n",
        [[(x, z, json.dumps({"name": "run", "arguments": {"cmd": y}})) for x, z, y in COMMANDS]],
        ['Tools:\n[{"name": "run", "parameters": {"cmd": "string"}}]\n\nReply with one call.\n\n'],
    ),
    # Markup.
    "details": (
        "<details>\n<summary>$x</summary>\n\n$y\n\n</details>",
        "\n\n",
        [FACTS, WORKED],
        ["", "## Quiz\n\nClick a question to see its answer.\n\n"],
    ),
    "wiki table": (
        "|-\n| $x || $y",
        "\n",
        [CAPITALS],
        ['{| class="wikitable"\n! Country !! Capital\n'],
    ),
    # Other languages.
    "chinese sentence": (
        "示例$n：评论“$x”的情感是$y。",
        "\n",
        [CHINESE],
        ["", "请判断下列评论的情感（正面或负面）。\n\n"],
    ),
    "japanese quiz": (
        "第$n問　$x\n正解は「$y」",
        "\n\n",
        [JAPANESE],
        ["", "次のクイズに答えてください。\n\n"],
    ),
    "german": (
        "Beispiel $n: Der Satz „$x“ heißt auf Deutsch: „$y“",
        "\n",
        [GERMAN],
        ["", "Übersetze bitte wie in den Beispielen.\n\n"],
    ),
    "portuguese": (
        "Avaliação do cliente: $x\nEssa avaliação é positiva ou negativa?\nR.: $y",
        "\n\n",
        [PORTUGUESE],
        ["", "Responda com uma só palavra.\n\n"],
    ),
    "hindi": (
        "$n. अंग्रेज़ी शब्द - $x, हिंदी अर्थ - $y",
        "\n",
        [
            [
                *(("water", "", "पानी"), ("book", "", "किताब"), ("house", "", "घर")),
                *(("friend", "", "दोस्त"), ("tree", "", "पेड़"), ("milk", "", "दूध")),
            ]
        ],
        ["", "शब्दों का हिंदी में अनुवाद कीजिए।\n\n"],
    ),
    # Typed by hand.
    "should become": (
        "$x should become $y",
        "\n",
        [DATES],
        ["hey can you fix these dates for me? like this\n\n", "i need iso dates. so eg\n"],
        "and ",
    ),
    "uneven spacing": (
        "$x$z$y",
        "\n",
        [
            [
                (x, gap, y)
                for (x, _, y), gap in zip(
                    pool, (" --> ", "--> ", " --> ", "  --> ", " -->", " --> "), strict=True
                )
            ]
            for pool in (CAPITALS, DATES)
        ],
        ["", "finish the list pls\n"],
    ),
    "ex": (
        'ex$n: "$x" (this one is $y)',
        "\n",
        [REVIEWS, SENTENCES],
        ["I'm tagging some stuff for work, here's how I did the first few:\n\n", ""],
    ),
    "before and after": (
        "before- $x\nafter- $y",
        "\n\n",
        [MISTAKES, DATES],
        ["clean these up the same way I did. dont add anything\n\n", "Quick favour!!\n"],
        "ok your go\n\n",
    ),
}


def drawn(seed):
    return drawn_from(STYLES, seed, unspaced=0.7)
