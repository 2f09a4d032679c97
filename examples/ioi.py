"""Indirect object identification in GPT-2 (Wang et al. 2022): its roles, and its circuit.

In "When Mary and John went to the store, John gave a ring to", the answer is the name that is not
repeated. Run `python examples/ioi.py`. The prompts are model-written.
"""

import random

import pandas as pd
from torch import Tensor

import iclprobe
from iclprobe import Batch, CausalTest, Role

PUBLISHED = {
    "name-mover": "L9H6 L9H9 L10H0",
    "backup name-mover": "L9H0 L9H7 L10H1 L10H2 L10H6 L10H10 L11H2 L11H9",
    "negative name-mover": "L10H7 L11H10",
    "s-inhibition": "L7H3 L7H9 L8H6 L8H10",
    "induction": "L5H5 L5H8 L5H9 L6H9",
    "duplicate-token": "L0H1 L0H10 L3H0",
    "previous-token": "L2H2 L4H11",
}
NAMES = ("Mary", "John", "Alice", "James", "Emily", "David", "Sarah", "Peter", "Laura", "Tom")
PLACES, GIFTS = ("store", "school", "garden", "station"), ("ring", "book", "drink", "snack")
FRAMES = (
    "When FIRST and SECOND went to the PLACE, GIVER gave a GIFT to",
    "After FIRST and SECOND had lunch at the PLACE, GIVER handed a GIFT to",
    "While FIRST and SECOND were at the PLACE, GIVER decided to give a GIFT to",
)


def prompts(rows: int = 64, seed: int = 0) -> pd.DataFrame:
    """In the counterfactual, the other person gives. `{{name:words}}` marks a span."""
    draw, found = random.Random(seed), []
    for _ in range(rows):
        giver, receiver = names = draw.sample(NAMES, 2)
        frame = draw.choice(FRAMES).replace("PLACE", draw.choice(PLACES))
        frame, order = frame.replace("GIFT", draw.choice(GIFTS)), draw.sample(names, 2)
        texts = [_filled(frame, order, name) for name in (giver, receiver)]
        found.append([*texts, f" {receiver}", f" {giver}"])
    columns = ["prompt", "counterfactual", "answer", "counterfactual_answer"]
    return pd.DataFrame(found, columns=columns)


def _filled(frame: str, order: list[str], giver: str) -> str:
    for slot, name in zip(("FIRST", "SECOND"), order, strict=True):
        frame = frame.replace(slot, f"{{{{{'s1' if name == giver else 'io'}:{name}}}}}")
    return frame.replace("GIVER", f"{{{{s2:{giver}}}}}")


def attends(name: str, queries: str, keys: str, shift: int = 0, into: str = "") -> Role:
    """The role of attending from one span to another, or to the token `shift` after it."""

    def weights(batch: Batch) -> Tensor:
        wanted = batch.mask(keys).roll(shift, dims=1)
        return wanted[:, None].expand(-1, wanted.shape[1], -1)

    claim = f"{queries} attends to {'the token after ' * shift}{keys}"
    test = CausalTest("counterfactual", "z", queries, into=into)
    return Role(name, queries, claim, "Wang et al. 2022", weights, test, "position")


ROLES = [
    attends("name-mover", "last", "io"),
    attends("s-inhibition", "last", "s2", into="name-mover.q"),
    attends("induction", "s2", "s1", shift=1),
    attends("duplicate-token", "s2", "s1"),
]


def against_published(found: iclprobe.Discovery) -> pd.DataFrame:
    """For each published class, its heads inside and outside the circuit; and the others inside."""
    sources = (edge.source for edge in found.circuit if edge.source.head is not None)
    inside = dict.fromkeys(f"L{site.layer}H{site.head}" for site in sources)
    classes = {name: heads.split() for name, heads in PUBLISHED.items()}
    classes["unpublished"] = [h for h in inside if h not in " ".join(PUBLISHED.values()).split()]
    return pd.DataFrame(
        {
            "class": name,
            "found": [head for head in heads if head in inside],
            "missed": [head for head in heads if head not in inside],
        }
        for name, heads in classes.items()
    )


def main() -> None:
    model = iclprobe.load("openai-community/gpt2", task=prompts())
    findings = iclprobe.probe(model, ROLES, on_stage=print)
    print(findings.verdicts[["role", "heads", "opposing", "transfer", "verdict"]].to_string())
    print(findings.write("reports/ioi", overwrite=True))
    found = iclprobe.discover_circuit(model, on_stage=print)
    print(found, against_published(found).to_string(), sep="\n")


if __name__ == "__main__":
    main()
