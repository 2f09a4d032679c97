"""Seeded few-shot prompts: a drawn frame around model-written fields."""

import random

WORDS = [
    *(("otter", "loutre"), ("sea salt", "sel de mer"), ("x-ray", "radio"), ("winter", "hiver")),
    *(("bread", "pain"), ("to run", "courir"), ("Monday", "lundi"), ("green", "vert")),
]
SENTENCES = [
    ("The soup was cold, and it came late.", "negative"),
    ("What a view!", "positive"),
    ("It is long, but it is worth it.", "positive"),
    ("Why did I pay for this?", "negative"),
    ("Doors open at 7:30 - or so they say.", "neutral"),
    ('A "deluxe" room (no window).', "negative"),
]
PARAGRAPHS = [
    ("We left at dawn.\n\nThe road was empty.", "travel"),
    ("Prices rose again.", "economy"),
    ("She scored twice.\nThe crowd sang.\n\nIt was a fine night.", "sport"),
    ("The bill passed.\n\nFew had read it.", "politics"),
    ("Rain is due.\nTake a coat.", "weather"),
]
REASONED = [
    ("Is 9 a prime?", "It is 3 times 3. So it is composite.\n\nThe answer is no."),
    ("Is 7 odd?", "Half of it is 3.5, which is not whole.\n\nThe answer is yes."),
    ("Is a bat a bird?", "A bat has fur.\nA bird has feathers.\n\nThe answer is no."),
    ("Is ice water?", "Ice is frozen water. The answer is yes."),
    ("Is Mars a star?", "Mars is a planet.\n\nThe answer is no."),
]
NAMES = [
    *(("Q", "A"), ("Input", "Output"), ("text", "label"), ("Frage", "Antwort")),
    *(("Source text", "Final answer"), ("x", "f(x)"), ("问题", "答案"), ("user_msg", "bot_msg")),
]
ABOVE = ["", "", "Continue the list.\n", "Read each one, and answer.\n\n", "<|endoftext|>", "<s>"]

# Each gives what opens an example, what comes before its label, and what closes it.
STYLES = {
    "colon": lambda a, b: (f"{a}: ", f"\n{b}: ", ""),
    "bold": lambda a, b: (f"**{a}:** ", f"\n**{b}:** ", ""),
    "heading": lambda a, b: (f"### {a}:\n", f"\n\n### {b}:\n", ""),
    "tags": lambda a, b: (f"<{a}>", f"</{a}>\n<{b}>", f"</{b}>"),
    "numbered": lambda a, b: (f"{a} {{n}}: ", f"\n{b} {{n}}: ", ""),
    "one line": lambda a, b: (f"{a}: ", f" | {b}: ", ""),
    "json": lambda a, b: (f'{{"{a}": "', f'", "{b}": "', '"}'),
    "chat": lambda a, b: (f"<|turn|>{a}\n", f"<|end|>\n<|turn|>{b}\n", "<|end|>"),
    "arrow": lambda a, b: ("", " -> ", ""),
    "label only": lambda a, b: ("", f"\n{b}: ", ""),
}
QUOTES = "\"'`“”«»「」 "
SEPARATORS = ["\n", "\n\n", "\n---\n", "\n\n###\n\n"]


def drawn(seed, styles=STYLES, separators=SEPARATORS):
    """A prompt, its examples and its query."""
    draw = random.Random(seed)
    opens, cuts, closes = styles[draw.choice(list(styles))](*draw.choice(NAMES))
    # With no opener, nothing in a frame tells a field's blank line from one between examples.
    fields = draw.choice([WORDS, SENTENCES, *[PARAGRAPHS, REASONED] * bool(opens.strip("-* "))])
    *examples, (query, _) = draw.sample(fields, draw.randint(3, 5))
    written = [f"{opens}{x}{cuts}{y}{closes}" for x, y in examples] + [f"{opens}{query}{cuts}"]
    numbered = (one.replace("{n}", str(n)) for n, one in enumerate(written, 1))
    return draw.choice(ABOVE) + draw.choice(separators).join(numbered), examples, query


def is_right(found, examples, query):
    """Each label is exact, but for quotation marks or a full stop that the frame adds. Each input
    holds its first field, with any names and markup, and nothing from above the examples.
    """
    inputs, wanted = [*(x for x, _ in found.examples), found.query or ""], [*dict(examples), query]
    labels = zip((y for _, y in found.examples), (y for _, y in examples), strict=False)
    return (
        len(inputs) == len(wanted)
        and all(
            y in (own, own.removesuffix("."), own.removesuffix(".").strip(QUOTES))
            for own, y in labels
        )
        and all(x in own for x, own in zip(wanted, inputs, strict=True))
        and not any(
            above in inputs[0] and above not in inputs[1] for above in map(str.strip, ABOVE)
        )
    )
