"""The verdict rule on GPT-2, against the heads that Wang et al. (2022) published."""

from typing import ClassVar

import pytest
import torch

import iclprobe
from iclprobe import CausalTest, Role
from iclprobe.analysis.verdicts.findings import assess
from iclprobe.analysis.verdicts.rule import THRESHOLDS
from iclprobe.trained_models.tasks import Batch
from iclprobe.trained_models.tasks.tokens import START, WorthTask

NAMES = (" Mary", " John")
PLACES, GIFTS = (" store", " school", " garden", " station"), (" ring", " book", " drink", " snack")
FRAME = (START, "When", None, " and", None, " went", " to", " the", None, ",")
FRAME += (None, " gave", " a", None, " to")
WORDS = tuple(dict.fromkeys((*NAMES, *PLACES, *GIFTS, *filter(None, FRAME))))
FIRST, SECOND, PLACE, SUBJECT, GIFT = (at for at, word in enumerate(FRAME) if word is None)


class IndirectObject(WorthTask):
    name: str = "indirect-object"

    conditions: ClassVar = ("names",)
    counterfactuals: ClassVar = {"subject": "makes the other name the giver"}
    regions: ClassVar = ("context", "query")
    words: ClassVar = WORDS
    worth: ClassVar = torch.tensor([1.0, -1.0]).double()
    length: ClassVar = len(FRAME)
    readout_positions: ClassVar = (len(FRAME) - 1,)

    def sample(self, prompts, generator, condition=None):
        symbols = torch.tensor([WORDS.index(word or START) for word in FRAME]).repeat(prompts, 1)
        for at, words in ((FIRST, NAMES), (SUBJECT, NAMES), (PLACE, PLACES), (GIFT, GIFTS)):
            drawn = torch.randint(len(words), (prompts,), generator=generator)
            symbols[:, at] = WORDS.index(words[0]) + drawn
        symbols[:, SECOND] = 1 - symbols[:, FIRST]
        return self.batch(symbols)

    def batch(self, symbols):
        last = (torch.arange(self.length) == self.length - 1).expand_as(symbols)
        return Batch(
            values=symbols[..., None].double(),
            targets=self.worth[1 - symbols[:, SUBJECT, None]],
            example_of=last.long(),
            masks={"context": ~last, "query": last},
            hidden={},
        )

    def counterfactual(self, batch, name, generator):
        symbols = batch.values[..., 0].long()
        symbols[:, SUBJECT] = 1 - symbols[:, SUBJECT]
        return self.batch(symbols)

    def ideal(self, batch):
        return batch.targets

    def context_free(self, batch):
        return torch.zeros_like(batch.targets)

    def token_names(self):
        return [str(at) for at in range(self.length)]


def receiver(batch):
    symbols = batch.values[..., 0]
    return (symbols == 1 - symbols[:, SUBJECT, None])[:, None].expand(-1, len(FRAME), -1)


NAME_MOVER = Role(
    "name-mover",
    "query",
    "the last token attends to the name that is not repeated",
    "Wang et al. 2022",
    weights=receiver,
    test=CausalTest("subject", "z", "query"),
    depends_on="content",
)


@pytest.mark.slow
def test_name_movers_and_negative_name_movers_come_out_apart():
    model = iclprobe.load("openai-community/gpt2", task=IndirectObject())
    (row,) = assess(model, [NAME_MOVER], prompts=32).verdicts.itertuples()
    assert row.opposing == "L10H7 L11H10"
    assert {"L9H6", "L9H9", "L10H0"} <= set(row.heads.split())
    assert row.transfer_low > THRESHOLDS.minor
