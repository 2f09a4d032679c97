"""How `segment` reads a prompt that only one pair fits."""

from iclprobe.probes.segment.feasible import feasible_parses
from iclprobe.probes.segment.prompts import conclude

PAIRS = [("crème brûlée", "dessert"), ("борщ", "soup"), ("寿司", "fish dish")]


def only(prompt, **options):
    (parse,), _ = feasible_parses(prompt, **options)
    return parse


def read(prompt):
    """What `segment` says where one pair is left, and no model has a say."""
    (parse,), doubts = feasible_parses(prompt)
    return conclude([(parse, 0.0)], doubts)
