"""A known answer: a model, and the truth about each role of its task."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from iclprobe.trained_models.network.model import Model

Claim = tuple[str, str]
"""A role's name, and its queries."""


@dataclass(frozen=True)
class Case:
    """`model.config.circuit.roles` names the heads of each true role. Every other role is false."""

    model: Model
    shares: Mapping[Claim, float] = field(default_factory=dict)
    """The share of the answer that a true role's heads carry, by design, where it is under 1."""
    redundant: frozenset[Claim] = frozenset()
    """The true roles whose heads the model can do without, since another route suffices too."""
    unclear: frozenset[Claim] = frozenset()
    """The roles that the design makes neither true nor false. They are not marked."""


@dataclass(frozen=True)
class Family:
    about: str
    """One line: what these models do, and so how they could fool a verdict."""
    build: Callable[..., Case]
    """From a seed, which also sets the task's size, and then from a grade if there are any."""
    grades: tuple[float, ...] = ()
    graded_by: str = ""
    """What a grade measures, as an axis would be labelled."""
    is_complete: bool = False
    """Whether every head that matters plays a true role, so that any unlike role is wrong."""
