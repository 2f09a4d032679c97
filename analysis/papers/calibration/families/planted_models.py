"""Known answers that were trained: the checkpoints that `planting` made. They are held out."""

from functools import partial
from pathlib import Path

from iclprobe.trained_models.loading.checkpoint import read_checkpoint

from ..cases import Case, Family

FOLDER = Path(__file__).with_name("planted")
SEEDS = 2
"""How many models of each design are shipped."""

_ABOUT = {
    "four-step": "Trained to match, aggregate at the labels, broadcast and retrieve.",
    "direct": "Trained to aggregate at the inputs, with decoys for the two roles that this skips.",
    "twin-heads": "Trained for induction, with a decoy of the same pattern beside each head.",
    "resting-heads": "Trained for induction, with 0.6 of each head's attention on the start token.",
    "primal-step": "Trained for one primal step of regression, beside a decoy of the dual step.",
    "dual-step": "Trained for one dual step of regression, beside a decoy of the primal step.",
}


def _shipped(design: str, seed: int) -> Case:
    return Case(read_checkpoint(FOLDER / f"{design}-{seed % SEEDS}"))


FAMILIES: dict[str, Family] = {
    f"planted-{design}": Family(about, partial(_shipped, design), is_complete=True)
    for design, about in _ABOUT.items()
}
