"""`segment`: what a prompt of 20 examples costs once GPT-2 is loaded."""

import time

from iclprobe.probes.segment.language_model import LanguageModel
from iclprobe.probes.segment.prompts import DEFAULT_LM, segment

from .measure import Row

EXAMPLES = 20
_THINGS = ("soup", "hotel", "novel", "concert", "laptop", "garden", "lecture")
_VERDICTS = {
    "was far better than anyone in our family had expected": "positive",
    "turned out to be a dreadful waste of a long afternoon": "negative",
    "left me with no strong feeling one way or the other": "neutral",
}


def twenty_examples(name: str = DEFAULT_LM) -> list[Row]:
    """Sentences with one feasible pair, and with two, each of which has spans of its own."""
    pairs = [(f"The {thing} {x}", y) for thing in _THINGS for x, y in _VERDICTS.items()]
    *examples, (query, _) = pairs[: EXAMPLES + 1]
    endings = {"plain": "\n", "ambiguous": ", {0} / {0}; "}
    rows = []
    for case, ending in endings.items():
        prompt = "".join(f"{x} -> {y}{ending.format(y)}" for x, y in examples) + f"{query} ->"
        lm = LanguageModel(name, "cpu")  # Anew, so that nothing is warm.
        start, used = time.perf_counter(), time.process_time()
        feasible = len(segment(prompt, lm).ranking)
        seconds, cpu = time.perf_counter() - start, time.process_time() - used
        note = f"{EXAMPLES} examples, {feasible} feasible, {cpu:.1f} CPU s"
        rows.append({"benchmark": "segment", "case": case, "seconds": seconds, "note": note})
    return rows
