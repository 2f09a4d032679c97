"""The terms in which a head's attention is described. Each is a number for every query and key."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, cached_property, partial
from itertools import product

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from iclprobe.trained_models.tasks import Batch, Task
from iclprobe.trained_models.tasks.tokens import TokenTask

from .roles import Quantities, Role

_MAX_OFFSET, _MAX_WINDOW, _MAX_SLOTS, _MAX_CHANNELS, _MAX_SWITCHES = 8, 16, 32, 32, 64


@dataclass(frozen=True)
class Rows:
    """Some queries of some prompts: the rows of attention that are described."""

    task: Task
    batch: Batch
    prompt: Int[Tensor, " row"]
    query: Int[Tensor, " row"]

    def at_query(self, by_token: Tensor) -> Tensor:
        """From [batch, pos, ...] to [row, 1, ...]."""
        return by_token[self.prompt, self.query][:, None]

    def at_keys(self, by_token: Tensor) -> Tensor:
        """From [batch, pos, ...] to [row, key, ...]."""
        return by_token[self.prompt]

    @cached_property
    def tokens_back(self) -> Int[Tensor, "row key"]:
        return self.query[:, None] - torch.arange(self.task.length)

    @cached_property
    def examples_back(self) -> Int[Tensor, "row key"]:
        return self.at_query(self.batch.example_of) - self.at_keys(self.batch.example_of)

    @cached_property
    def slots(self) -> Int[Tensor, "batch pos"]:
        """Each token's place in its example."""
        example = self.batch.example_of
        position = torch.arange(self.task.length).expand_as(example)
        starts = position * (example != example.roll(1, dims=1))
        return position - starts.cummax(dim=1).values

    @cached_property
    def variables(self) -> dict[str, Tensor]:
        return self.task.variables(self.batch)

    @cached_property
    def quantities(self) -> Callable[[Quantities], dict[str, Float[Tensor, "row key"]]]:
        here, batch = (self.prompt, self.query), self.batch
        return cache(lambda source: {name: own[here] for name, own in source(batch).items()})

    def visible(self, causal: bool) -> Bool[Tensor, "row key"]:
        return (self.tokens_back >= 0) | (not causal)


class Reads(IntEnum):
    POSITION = 0
    KEY = 1
    """The key's value alone."""
    PAIR = 2
    """The key, together with what the query holds or could know."""


@dataclass(frozen=True)
class Term:
    keys: str
    """The keys at which it is high, as in "it favours ..."."""
    label: str
    """What a head that favours them does, in at most four words."""
    compute: Callable[[Rows], Tensor]
    """Gives [row, key]: booleans for a set of keys, and numbers for a quantity."""
    reads: Reads = Reads.POSITION
    opposite: str = ""
    """The label of a head that avoids them, for a term that reads content."""

    def __call__(self, rows: Rows) -> Float[Tensor, "row key"]:
        return self.compute(rows).double().expand_as(rows.tokens_back)


def vocabulary(task: Task, batch: Batch) -> list[Term]:
    """In order of preference, for terms that the prompts cannot tell apart."""
    return [*_places(task, batch), *_matches(task), *_variables(task, batch), *_key_values(task)]


def rare_terms(
    task: Task, batch: Batch, roles: Sequence[Role], quantities: Quantities
) -> list[Term]:
    """For a head that the vocabulary misses. Offered at once, they would crowd out plainer ones."""
    of_the_theory = {term.keys: term for term in _of_the_theory(batch[:2], roles, quantities)}
    examples = [
        Term(f"the example {back} back", f"pools example {back} back", partial(_in_example, back))
        for back in range(2, _MAX_OFFSET + 1)
    ]
    windows = [
        Term(f"the {size} tokens before it", f"pools last {size} tokens", partial(_within, size))
        for size in range(2, _MAX_WINDOW + 1)
    ]
    return [*examples, *windows, *_switches(task, batch), *of_the_theory.values()]


def _places(task: Task, batch: Batch) -> Iterator[Term]:
    yield Term("itself", "attends to itself", lambda r: r.tokens_back == 0)
    yield Term("its own example", "pools its example", partial(_in_example, 0))
    yield Term("the previous example", "pools previous example", partial(_in_example, 1))
    for name in batch.masks:
        plural = _word(name) if name.endswith("s") else f"{_word(name)} tokens"
        yield Term(f"the {name} tokens", f"pools {plural}", partial(_in_set, name))
    for slot, name in _slot_names(task, batch).items():
        at, the = partial(_in_slot, slot), name if " " in name else f"the {name}"
        yield Term(f"{the} of its own example", f"fetches {name}", partial(at, 0))
        yield Term(f"{the} of the previous example", f"fetches previous {name}", partial(at, 1))
        yield Term(f"{the} of every example", f"pools every {name}", partial(at, None))
    yield Term(
        "its own slot in every example",
        "pools its column",
        lambda r: r.at_keys(r.slots) == r.at_query(r.slots),
    )
    yield Term("the first token", "reads first token", lambda r: r.tokens_back == r.query[:, None])
    yield Term("the previous token", "fetches previous token", partial(_back, 1))
    for offset in range(2, _MAX_OFFSET + 1):
        yield Term(f"the token {offset} back", f"fetches {offset} back", partial(_back, offset))
    yield Term("nearer tokens", "favours nearer tokens", lambda r: -r.tokens_back.abs())


def _slot_names(task: Task, batch: Batch) -> dict[int, str]:
    """Such as "input 2": a token set that every example has, and a count within it.

    There are none unless all the examples have the same length.
    """
    period = int((batch.example_of[0] == 0).sum())
    if task.length % (period or 1) or not 1 < period <= _MAX_SLOTS:
        return {}
    if (batch.example_of != torch.arange(task.length) // period).any():
        return {}
    names: dict[int, str] = {}
    for name, mask in batch.masks.items():
        slots = mask.reshape(-1, period).all(dim=0).nonzero()[:, 0].tolist()
        for count, slot in enumerate(slots):
            noun = _word(name).removesuffix("s")
            names.setdefault(slot, f"{noun} {count}" if len(slots) > 1 else noun)
    return {slot: names.get(slot, f"slot {slot}") for slot in range(period)}


def _word(name: str) -> str:
    return "-".join(name.split())


def _in_set(name: str, rows: Rows) -> Tensor:
    return rows.at_keys(rows.batch.mask(name))


def _in_slot(slot: int, examples_back: int | None, rows: Rows) -> Tensor:
    found = rows.at_keys(rows.slots) == slot
    return found if examples_back is None else found & (rows.examples_back == examples_back)


def _in_example(back: int, rows: Rows) -> Tensor:
    return rows.examples_back == back


def _within(size: int, rows: Rows) -> Tensor:
    return (rows.tokens_back > 0) & (rows.tokens_back <= size)


def _back(offset: int, rows: Rows) -> Tensor:
    return rows.tokens_back == offset


_COMPARISONS: dict[str, tuple[str, Callable[[Tensor, Tensor], Tensor]]] = {
    "product": ("has a high product with its own", lambda q, k: (q * k).sum(dim=-1)),
    "distance": ("is near its own", lambda q, k: -(q - k).square().sum(dim=-1)),
    "equality": ("equals its own", lambda q, k: (q == k).all(dim=-1)),
}


def _matches(task: Task) -> Iterator[Term]:
    """A symbol's index is no quantity, so symbols can only be equal."""
    kinds = [("keys", "matches"), ("keys that follow a token", "matches predecessor")]
    for shift, (keys, verb) in enumerate(kinds):
        for name in ["equality"] if isinstance(task, TokenTask) else _COMPARISONS:
            phrase, compare = _COMPARISONS[name]
            compute = partial(_compared, compare, shift)
            label = f"{verb} by {name}"
            yield Term(f"{keys} whose value {phrase}", label, compute, Reads.PAIR, f"mis{label}")


def _compared(compare: Callable[[Tensor, Tensor], Tensor], shift: int, rows: Rows) -> Tensor:
    values = rows.batch.values
    found = compare(rows.at_query(values), rows.at_keys(values.roll(shift, dims=1)))
    return found * (torch.arange(rows.task.length) >= shift)


def _variables(task: Task, batch: Batch) -> Iterator[Term]:
    """A variable has an entry for each channel of a token, or else for each slot of an example."""
    for name, value in task.variables(batch).items():
        if 1 < value.shape[-1] <= task.channels:
            keys, read = f"keys whose value has a high product with the task's {name}", _along
        else:
            keys, read = f"the slots in the task's {name}", _by_slot
        word = _word(name)
        yield Term(keys, f"follows {word}", partial(read, name), Reads.PAIR, f"opposes {word}")


def _along(name: str, rows: Rows) -> Tensor:
    variable = rows.at_query(rows.variables[name])
    return (variable * rows.at_keys(rows.batch.values[..., : variable.shape[-1]])).sum(dim=-1)


def _by_slot(name: str, rows: Rows) -> Tensor:
    variable, slots = rows.at_query(rows.variables[name])[:, 0], rows.at_keys(rows.slots)
    size = variable.shape[-1]
    return variable.gather(1, slots.clamp(max=size - 1)) * (slots < size)


def _switches(task: Task, batch: Batch) -> Iterator[Term]:
    """For a variable that is a set: its first slot, and any slot only where it has some member."""
    slots = _slot_names(task, batch)
    for name, value in task.variables(batch).items():
        cases = list(product(slots, range(value.shape[-1])))
        if len(cases) <= _MAX_SWITCHES and ((value == 0) | (value == 1)).all():
            if value.shape[-1] > task.channels:
                first = f"the first of the slots in the task's {name}"
                follows, opposes = (f"{v} {_word(name)}'s first" for v in ("follows", "opposes"))
                yield Term(first, follows, partial(_first_slot, name), Reads.PAIR, opposes)
            for slot, entry in cases:
                keys = f"its own {slots[slot]} where the task's {name} holds {entry}"
                label = f"switches by {_word(name)}"
                yield Term(keys, label, partial(_switched, slot, name, entry), Reads.PAIR, label)


def _first_slot(name: str, rows: Rows) -> Tensor:
    return rows.at_keys(rows.slots) == rows.at_query(rows.variables[name]).argmax(dim=-1)


def _switched(slot: int, name: str, entry: int, rows: Rows) -> Tensor:
    return _in_slot(slot, 0, rows) * rows.at_query(rows.variables[name])[..., entry]


def _of_the_theory(batch: Batch, roles: Sequence[Role], quantities: Quantities) -> Iterator[Term]:
    """The answer, the roles' fixed keys, and quantities such as a descent's residuals.

    In "residual at step 4", what follows " at " is only the nearest on offer: a descent at another
    rate passes for another step. So a label leaves it out, and a sentence does not assert it.
    """
    keys = "itself where the ideal answer is high"
    yield Term(keys, "gives positive answers", _answer, Reads.PAIR, "gives negative answers")
    for role in roles:
        if role.depends_on == "position":
            label = f"has {_word(role.name)}'s keys"
            yield Term(f"the keys of {role.name}", label, partial(_role_keys, role))
    sources: list[Quantities] = [partial(_followed, role) for role in roles if role.follows]
    for source in [*sources, quantities]:
        for name in source(batch):
            kind, _, detail = name.partition(" at ")
            keys = f"keys with a high {kind}" + f" (most like that at {detail})" * bool(detail)
            follows, opposes = (f"{verb} {_word(kind)}" for verb in ("follows", "opposes"))
            yield Term(keys, follows, partial(_quantity, source, name), Reads.PAIR, opposes)


def _answer(rows: Rows) -> Tensor:
    return (rows.tokens_back == 0) * rows.task.ideal(rows.batch)[rows.prompt, -1:]


def _role_keys(role: Role, rows: Rows) -> Tensor:
    return role.weights(rows.batch)[rows.prompt, rows.query] > 0


def _followed(role: Role, batch: Batch) -> dict[str, Tensor]:
    keys = role.keys(batch)
    return {name: own * keys for name, own in role.quantities(batch).items()}


def _quantity(source: Quantities, name: str, rows: Rows) -> Tensor:
    return rows.quantities(source)[name]


def _key_values(task: Task) -> Iterator[Term]:
    """The query's value alone is the same at every key, so it is no term."""
    if isinstance(task, TokenTask):
        return
    for channel in range(task.channels if task.channels <= _MAX_CHANNELS else 0):
        name = "value" if task.channels == 1 else f"channel {channel}"
        high, low = (f"favours {side} {name}" for side in ("high", "low"))
        yield Term(f"keys with a high {name}", high, partial(_channel, channel), Reads.KEY, low)
    yield Term("keys far from 0", "favours large values", _size, Reads.KEY, "favours small values")


def _channel(channel: int, rows: Rows) -> Tensor:
    return rows.at_keys(rows.batch.values[..., channel])


def _size(rows: Rows) -> Tensor:
    return rows.at_keys(rows.batch.values.square().sum(dim=-1))
