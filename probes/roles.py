"""A role: one claim of a theory about what some heads attend to, and how to test it."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from iclprobe.trained_models.base.errors import InputError, describe_exception, require_known
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.tasks import Batch, Task

Quantities = Callable[[Batch], Mapping[str, Tensor]]
_LARGEST = torch.finfo(torch.float64).max


@dataclass(frozen=True)
class CausalTest:
    """Patch the heads' `component` at the token set `positions`, from `counterfactual`."""

    counterfactual: str
    component: Literal["pattern", "z"]
    positions: str
    _: KW_ONLY
    also: tuple[str, ...] = ()
    """More counterfactuals, each of which must transfer too. They pin down what is carried."""
    into: str = ""
    """For a path: the only readers that see the patch, as `name-mover.q` for the queries of an
    earlier role's heads, or `L9H9.k + L9H6.v`."""

    @property
    def readers(self) -> list[tuple[str, str]]:
        """Each one's role or head, and which of its inputs."""
        return [one.strip().rpartition(".")[::2] for one in self.into.split(" + ") if self.into]

    @property
    def counterfactuals(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((self.counterfactual, *self.also)))


@dataclass(frozen=True)
class Role:
    """A claim that some heads attend as `weights` says, and the patch that tests it.

    These fields are optional:

    - `ignores_self` leaves out a query's attention to itself, and renormalises the rest.
    - `claims_uniformity` also judges whether the keys get exactly their predicted shares.
    - `keeps(batch)` is for heads that pool many keys. It marks a few, named by `keeps_name`, to
      which a key knockout confines the heads. One key alone must then not suffice.
    - `follows(batch)` gives signed quantities by name, each [batch, query or 1, key], with which
      attention should vary across the keys that `weights` marks. `fit` then replaces `mass`.
    - `picks` lets the heads pick among the keys in a way that the theory does not predict. The
      shares are then not tested, so a role with too many keys can be supported.
    - `observed_only` says that it was only seen in a trained model, and is no step of the
      construction. A report lists such roles apart. No verdict depends on it.
    """

    name: str
    queries: str
    """The token set whose attention is predicted."""
    claim: str
    """What the heads do, as a phrase: "labels attend to ..."."""
    source: str
    weights: Callable[[Batch], Float[Tensor, "batch query key"]]
    """The predicted attention up to scale. Rows of zeros are not scored."""
    test: CausalTest
    depends_on: Literal["content", "position"]
    """Sets the null: the mass on another prompt's keys, if those differ, or else an even share."""
    _: KW_ONLY
    ignores_self: bool = False
    claims_uniformity: bool = False
    keeps: Callable[[Batch], Bool[Tensor, "batch query key"]] | None = None
    keeps_name: str = "the kept keys"
    follows: Quantities | None = None
    picks: bool = False
    observed_only: bool = False

    def __post_init__(self) -> None:
        if self.follows and (self.ignores_self or self.claims_uniformity or self.keeps):
            raise InputError(
                f"role {self.name!r} has follows, so its rows are not shares; leave out "
                "ignores_self, claims_uniformity and keeps"
            )

    @property
    def label(self) -> str:
        return f"{self.name} ({self.queries})"

    @property
    def is_loose(self) -> bool:
        """Whether its verdict leaves the shares alone: they are not claimed, or judged apart."""
        return self.picks or self.claims_uniformity

    def predicted(self, batch: Batch) -> Float[Tensor, "batch query key"]:
        """Rows that sum to 1 at the scored queries, and to 0 elsewhere."""
        weights = self._scored(batch).double()
        if self.ignores_self:
            weights = weights * (1 - torch.eye(weights.shape[-1]))
        total = weights.sum(dim=-1, keepdim=True)
        return weights / total.where(total > 0, 1.0)

    def keys(self, batch: Batch) -> Bool[Tensor, "batch query key"]:
        return self._scored(batch).bool()

    def is_same(self, batch: Batch, other: Batch) -> bool:
        """Whether it predicts the same of both."""
        ours, theirs = (
            [self.predicted(own), *(self.quantities(own).values() if self.follows else ())]
            for own in (batch, other)
        )
        return all(map(torch.equal, ours, theirs))

    def _scored(self, batch: Batch) -> Tensor:
        """The weights at the scored queries. If they are `bool` they stay so, which is quicker."""
        weights, length = self.weights(batch), batch.values.shape[1]
        weights = weights if weights.dtype == torch.bool else weights.double()
        is_sound = weights.dtype == torch.bool or torch.equal(weights, weights.clamp(0, _LARGEST))
        if weights.shape != (len(batch), length, length) or not is_sound:
            raise InputError(
                "weights must be non-negative and finite, and of shape (batch, query, key) "
                f"= {(len(batch), length, length)}, got shape {tuple(weights.shape)}"
            )
        weights = weights * batch.mask(self.queries)[..., None]
        return weights if batch.padding is None else weights * ~batch.padding[:, None]

    @property
    def as_patched(self) -> "Role":
        """The role on those of its rows that its test patches. A verdict rests on these alone."""
        return replace(self, weights=self._patched_weights)

    def _patched_weights(self, batch: Batch) -> Tensor:
        return self._scored(batch) * batch.mask(self.test.positions)[..., None]

    def quantities(self, batch: Batch) -> dict[str, Float[Tensor, "batch query key"]]:
        """What the attention follows, by name."""
        found = self.follows(batch) if self.follows else None
        is_empty = isinstance(found, Mapping) and not found
        return checked_quantities(
            None if is_empty else found, batch, f"role {self.name!r}: follows"
        )


def checked_quantities(
    found: object, batch: Batch, source: str
) -> dict[str, Float[Tensor, "batch query key"]]:
    length = batch.values.shape[1]
    shapes = [(len(batch), queries, length) for queries in (length, 1)]
    if not isinstance(found, Mapping) or not all(
        torch.is_tensor(own) and own.shape in shapes and own.isfinite().all()
        for own in found.values()
    ):
        raise InputError(
            f"{source} must give a dict of finite tensors, each of shape "
            f"(batch, query, key) = {shapes[0]} or {shapes[1]}"
        )
    return {str(name): own.double().expand(shapes[0]) for name, own in found.items()}


def check_roles(task: Task, roles: Sequence[Role]) -> None:
    if not roles:
        raise InputError(
            f"task {task.name!r} has no roles to test; pass some, or define roles(task) in a plugin"
        )
    batch, labels = task.sample(8, stream(0), task.conditions[0]), set()
    for index, role in enumerate(roles):
        if not isinstance(role, Role):
            raise InputError(f"{role!r:.60} is not a Role; give a list of Role objects")
        if role.label in labels:
            raise InputError(f"two roles are called {role.label}; rename one")
        labels.add(role.label)
        try:
            _check_role(task, batch, role)
            _check_readers(role.test, roles[:index])
        except InputError as error:
            raise InputError(f"role {role.name!r}: {error}") from None


def _check_readers(test: CausalTest, earlier: Sequence[Role]) -> None:
    if not isinstance(test.into, str) or any(part not in [*"qkv"] for _, part in test.readers):
        raise InputError(
            f"into is {test.into!r:.60}; write it like name-mover.q or L9H9.k + L9H6.v"
        )
    if test.into and test.component != "z":
        raise InputError('a path starts at a head\'s output; make the component "z"')
    for reader, _ in test.readers:
        if not re.fullmatch(r"L\d+H\d+", reader):
            require_known("earlier role", reader, [role.name for role in earlier])


def _check_role(task: Task, batch: Batch, role: Role) -> None:
    if not isinstance(role.test.also, tuple):
        raise InputError(f"also is {role.test.also!r:.60}; give a tuple of names, with its comma")
    for counterfactual in role.test.counterfactuals:
        require_known("counterfactual", counterfactual, task.counterfactuals)
    require_known("component", role.test.component, ("pattern", "z"))
    require_known("depends_on", role.depends_on, ("content", "position"))
    for name in (role.queries, role.test.positions):
        batch.mask(name)
    try:
        weights = role.weights(batch)
    except Exception as error:
        raise InputError(describe_exception(error)) from None
    if not isinstance(weights, torch.Tensor):
        raise InputError(f"weights gives a {type(weights).__name__}; return a tensor")
    role.predicted(batch)
