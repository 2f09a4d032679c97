"""The runs: a base recipe, and arms that each change one thing in it or in another arm."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from iclprobe.trained_models.training.recipe import Recipe

SEEDS, STEPS, MORE_STEPS = (0, 1, 2), 3000, 7500


@dataclass(frozen=True)
class Arm:
    name: str
    change: str
    """In words."""
    settings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    parent: "Arm | None" = None

    def recipe(self, seed: int) -> Recipe:
        return Recipe.parse(self._tables() | {"seed": seed}, self.name)

    def _tables(self) -> dict[str, Any]:
        tables = self.parent._tables() if self.parent else {}
        tables |= {name: {**tables.get(name, {}), **own} for name, own in self.settings.items()}
        return tables


def arms(inputs: str) -> Iterator[Arm]:
    """As in the zoo, the Rademacher base has no curriculum, whose zeros would blur transfer."""
    is_mixed = inputs == "mixed"
    start: dict[str, dict[str, Any]] = {
        "task": {"name": "sparse-retrieval", "inputs": inputs},
        "model": {"n_layers": 4, "d_model": 32},
        "training": {"steps": STEPS, "curriculum_steps": 400 * is_mixed},
    }
    yield (base := Arm("base", "4 layers of one head, width 32", start))
    longer = {"training": {"steps": MORE_STEPS}}
    yield (length := Arm("length", f"{MORE_STEPS:,} steps", longer, base))
    # The changes that slow learning down start from the longer run.
    yield Arm("width", "width 64", {"model": {"d_model": 64}}, length)
    plain = {"training": {"factored_positions": False}}
    yield Arm("positions", "no position factors", plain, length)
    block = {"norm_placement": "stream-before", "act_fn": "gelu_new"}
    yield Arm("block", "the paper's block", {"model": block}, length)
    apart = {"encoding": {"name": "labels-apart"}}
    yield Arm("labels", "labels in a channel of their own", apart, length)
    # At the paper's rate of 1e-4, these steps would be a hundredth of its training.
    adam = {"optimizer": "adam", "beta2": 0.98, "epsilon": 1e-9, "learning_rate": 2e-3}
    yield Arm("optimiser", "Adam", {"training": adam}, length)
    if is_mixed:
        yield Arm("curriculum", "no curriculum", {"training": {"curriculum_steps": 0}}, length)
        # One layer each to match, to pool and to retrieve would leave no second head to retrieve.
        yield Arm("depth", "3 layers", {"model": {"n_layers": 3}}, length)
    else:
        yield Arm("curriculum", "a curriculum", {"training": {"curriculum_steps": 400}}, base)
