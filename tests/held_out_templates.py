"""Seeded few-shot prompts with model-written contents, in the styles of common harnesses."""

from more_templates import ALL, LINES, NUMBERS, PASSAGES, SENTENCES, WORDS, WORKED, drawn_from

# Each row is a question, its four options and the letter of the right one.
CHOICES = [
    ("Which gas makes up most of the air?", "Oxygen|Nitrogen|Argon|Carbon dioxide", "B"),
    ("If 3x + 2 = 17, what is x?", "3|4|5|15", "C"),
    ("A tariff is a tax on", "imported goods.|wages.|land.|inherited wealth.", "A"),
    ("A cart rolls at 2 m/s. How far does it go in 8 s?", "4 m|6 m|10 m|16 m", "D"),
    ("Which of these is first in, first out?", "A stack|A queue|A heap|None of these", "B"),
    ("The Danube flows into the ____.", "Baltic Sea|North Sea|Black Sea|Adriatic Sea", "C"),
    ("In humans, which organ makes insulin?", "The pancreas|The liver|The spleen|The lung", "A"),
]
EXAM = ["", "The following are multiple choice questions (with answers) about general topics.\n\n"]
PLAIN = ["", "", "<s> ", "<|begin_of_text|>", "Answer the last one in the same way.\n\n"]
DEFINED = ["Definition: In this task, you are given a text. Write the response it calls for.\n\n"]
FORMAT = ["Given the fields `text`, `note`, produce the field `answer`.\n\n---\n\n"]
TICKETS = ["", "Sort each support message by topic.\nGive the topic and nothing else.\n\n"]
MATH = [NUMBERS, WORKED]

# Each is an example, a separator, the pools that fit it, and what may stand above the examples.
# $x is the input, $z the second input, $a to $d the options, $y the label and $n the number.
STYLES = {
    "mmlu": ("$x\nA. $a\nB. $b\nC. $c\nD. $d\nAnswer: $y", "\n\n", [CHOICES], EXAM),
    "helm choices": (
        "Question: $x\nA. $a\nB. $b\nC. $c\nD. $d\nAnswer: $y",
        "\n\n",
        [CHOICES],
        EXAM,
    ),
    "bbh options": (
        "Q: $x\nOptions:\n(A) $a\n(B) $b\n(C) $c\n(D) $d\nA: $y",
        "\n\n",
        [CHOICES],
        ["", "Answer questions on school subjects.\n\n"],
    ),
    "agieval": (
        "Problem $n.    $x\nChoose from the following options:    (A)$a (B)$b (C)$c (D)$d\n"
        "The answer is therefore $y",
        "\n<END>\n",
        [CHOICES],
        ["Here are the answers for the problems in the exam.\n"],
    ),
    "squad": ("Background: $x\n\nQuestion: $z\n\nAnswer: $y", "\n\n", [PASSAGES], PLAIN),
    "bare text": ("$x\nQuestion: What is the topic?\nAnswer: $y", "\n\n", [SENTENCES], PLAIN),
    "step by step": ("Q: $x\nA: Let's think step by step.\n$y", "\n\n", [WORKED], PLAIN),
    "helm summary": (
        "###\nArticle: $x\n\nSummarize the above article in a few words.\n$y",
        "\n\n",
        [PASSAGES],
        [""],
    ),
    "promptsource question": (
        "$x\nWhat is this message about? $y",
        "\n\n",
        [SENTENCES],
        TICKETS,
    ),
    "promptsource reading": (
        'Read the following text and answer the question.\n\n$x\n\nBased on that text, "$z"\n$y',
        "\n\n\n",
        [PASSAGES],
        ["", "<s>"],
    ),
    "flan options": (
        "Message: $x\nWhich team should handle it?\n\nOPTIONS:\n- billing\n- bug report\n"
        "- feature request\n- shipping\n- account access\n- other\n$y",
        "\n\n\n",
        [SENTENCES],
        TICKETS,
    ),
    "flan brackets": ("[Q]: $x\n[A]: $y", "\n\n", ALL, PLAIN),
    "natural instructions": (
        "Positive Example $n -\nInput: $x\nOutput: $y",
        "\n\n",
        ALL,
        DEFINED,
    ),
    "gpt-3 arithmetic": ("Q: What is $x? A: $y", "\n", [NUMBERS], PLAIN),
    "translation phrase": ("Original phrase: $x\n\nOpposite phrase: $y", "\n\n", [WORDS], PLAIN),
    "double slash": ("$x // $y", "\n", [WORDS, SENTENCES], PLAIN),
    "tweet classifier": ('Message: "$x"\nTopic: $y', "\n###\n", [SENTENCES], TICKETS),
    "mbpp": (
        "You are an expert tutor, and here is your task: $x\n[BEGIN]\n$y\n[DONE]",
        "\n\n",
        MATH,
        ["", "<|endoftext|>"],
    ),
    "dspy": ("Text: $x\n\nNote: $z\n\nAnswer: $y", "\n\n---\n\n", [*LINES, WORKED], FORMAT),
    "human and assistant": (
        "\n\nHuman: $x\n\nAssistant: $y",
        "",
        ALL,
        ["", "Below is a conversation between a person and a helpful AI model."],
    ),
    "gemma": (
        "<start_of_turn>user\n$x<end_of_turn>\n<start_of_turn>model\n$y<end_of_turn>",
        "\n",
        ALL,
        ["<bos>"],
    ),
    "zephyr": (
        "<|user|>\n$x</s>\n<|assistant|>\n$y</s>",
        "\n",
        ALL,
        ["", "<|system|>\nKeep your replies short.</s>\n"],
    ),
    "urial": (
        "# Query:\n```$x```\n\n# Answer:\n```$y```",
        "\n\n",
        ALL,
        ["", "# Instruction\n\nEach query below is followed by a good answer.\n\n"],
    ),
    "boxed": ("Problem: Evaluate $$$x$$.\nAnswer: $$\\boxed{$y}$$", "\n\n", [NUMBERS], PLAIN),
    "comment and fence": ("# $x\n```text\n$y\n```", "\n\n", MATH, PLAIN),
}


def drawn(seed):
    return drawn_from(STYLES, seed, unspaced=0.7)
