"""A model described by what its parts read and write, in named residual subspaces."""

from collections.abc import Mapping, Sequence
from math import inf
from typing import Any, get_args

import torch

from iclprobe.trained_models.base.devices import usual_modes
from iclprobe.trained_models.base.errors import InputError, require_known
from iclprobe.trained_models.network.architecture import Attention
from iclprobe.trained_models.network.config import Config
from iclprobe.trained_models.network.encodings import Encoding, Raw
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import Site
from iclprobe.trained_models.tasks import Task

from .assembly import Part, circuit_of, refuse_many_parameters, shape_of, weights_of
from .signals import Signal, Subspace, aligned, as_numbers, as_signal, stack

MAX_WIDTH = 2048
MAX_READS = 100_000
"""Each may be a declared edge, and they grow as the square of the parts that add to one name."""


class Blueprint:
    """Each method adds one part, which writes a subspace, and returns that as a signal.

    A head or an MLP goes in the first layer where all that it reads has been written. With `add`
    it adds to the subspace of its name, which starts at 0, and waits for that one's readers too.
    """

    def __init__(
        self,
        task: Task,
        encoding: Encoding | None = None,
        *,
        attention: Attention = "softmax",
        causal: bool = True,
    ) -> None:
        require_known("attention", attention, get_args(Attention))
        self.task, self.encoding = task, encoding or Raw()
        self.attention, self.causal = attention, causal
        self._parts: list[Part] = []
        self._spaces: dict[str, list[Subspace]] = {}
        self._last_read: dict[str, int] = {}
        self._reads = self._numbers = 0

    def __getitem__(self, name: str) -> Signal:
        require_known("subspace", name, self._spaces)
        spaces = self._spaces[name]
        identity = as_numbers(torch.eye(spaces[0].size))
        return Signal(dict.fromkeys(spaces, identity), as_numbers(torch.zeros(len(identity))))

    def token(self, name: str, features: slice = slice(None)) -> Signal:
        """Embed some of the features that the encoding gives a token."""
        total = self.encoding.features(self.task)
        chosen = range(total)[features]
        space = self._claim(name, len(chosen), Site("embed"), positional=False)
        table = torch.arange(total)[:, None] == torch.tensor(chosen)
        return self._add(Part(space, {}, as_numbers(table)))

    def position(self, name: str, table: Any) -> Signal:
        """Embed a table that has a number, or a row, for each position."""
        table = as_numbers(table)
        if table.ndim not in (1, 2) or len(table) != self.task.length:
            raise InputError(
                f"the table for {name!r} has shape {tuple(table.shape)}; "
                f"give one row for each of the {self.task.length} positions"
            )
        table = table.reshape(len(table), -1)
        space = self._claim(name, table.shape[1], Site("embed"), positional=True)
        return self._add(Part(space, {}, table))

    def attend(
        self,
        name: str,
        scores: Sequence[tuple[Any, Any]],
        value: Any,
        plays: Sequence[tuple[str, str]] = (),
        *,
        add: bool = False,
    ) -> Signal:
        """Add a head that writes the sum of `value` over the keys, weighted by its attention.

        A key's logit is the sum, over the (query, key) pairs in `scores`, of their dot product.
        `plays` declares the head's roles, as (role, queries) pairs.
        """
        pairs = [aligned(query, key) for query, key in scores]
        inputs = {
            "q": stack(*(query for query, _ in pairs)),
            "k": stack(*(key for _, key in pairs)),
            "v": as_signal(value),
        }
        layer = (self._ready(inputs, name) + 1) // 2
        writers = [part.space.writer for part in self._parts]
        head = sum(site.component == "z" and site.layer == layer for site in writers)
        size = inputs["v"].width
        space = self._claim(name, size, Site("z", layer, head), _positional(inputs), add)
        return self._add(Part(space, inputs, torch.eye(size), tuple(plays)))

    def relu(self, name: str, hidden: Signal, out: Any = None, *, add: bool = False) -> Signal:
        """Add MLP units that write `relu(hidden) @ out`, or `relu(hidden)` with no `out`."""
        inputs = {"mlp": as_signal(hidden)}
        units = inputs["mlp"].width
        size = units if out is None else (inputs["mlp"] @ out).width
        site = Site("mlp", self._ready(inputs, name) // 2)
        space = self._claim(name, size, site, _positional(inputs), add)
        matrix = torch.eye(units) if out is None else as_numbers(out).reshape(units, size)
        return self._add(Part(space, inputs, matrix))

    @usual_modes()
    def assemble(
        self, readout: Signal, name: str = "model", *, uniform: bool | None = None
    ) -> Model:
        """The model whose output is `readout`. It declares the parts that `readout` depends on.

        `uniform` is stored in the declared circuit.
        """
        self._ready({"readout": readout})
        self._require_current(readout, inf, "the readout")
        features = self.encoding.features(self.task)
        shape = shape_of(self._parts, self.task.length, features, readout.width, self.causal)
        fields = {"format": 1, "task": self.task, "model": shape, "encoding": self.encoding}
        circuit = circuit_of(self._parts, readout, uniform)
        config = Config.parse(fields | {"attention": self.attention, "circuit": circuit}, name)
        return Model(config, weights_of(shape, self._parts, readout), name)

    def _ready(self, inputs: Mapping[str, Signal], name: str = "") -> int:
        """The first step that can read `inputs`, and write `name` unseen by its readers so far."""
        step = self._last_read.get(name, 0)
        for space in (space for signal in inputs.values() for space in signal.reads):
            if space not in self._spaces.get(space.name, ()):
                raise InputError(f"{space.name!r} belongs to another blueprint; add it to this one")
            step = max(step, space.step + 1)
        return step

    def _require_current(self, signal: Signal, step: float, reader: str) -> None:
        """A subspace holds only the sum of what has been added to it, and none of the terms."""
        for name, rows in {space.name: rows for space, rows in signal.reads.items()}.items():
            terms = [signal.reads.get(space) for space in self._spaces[name] if space.step < step]
            others = (term for term in terms if term is not rows)
            if not all(term is not None and torch.allclose(term, rows) for term in others):
                raise InputError(
                    f"{reader} reads a value of {name!r} that has been added to by then; read the "
                    "latest one, or keep the earlier one in a subspace of its own"
                )

    def _claim(
        self, name: str, size: int, writer: Site, positional: bool, add: bool = False
    ) -> Subspace:
        if name in self._spaces:
            held = self._spaces[name][0]
            if not add:
                raise InputError(f"the subspace {name!r} is already written; choose another name")
            if size != held.size:
                raise InputError(f"cannot add a width of {size} to {name!r}; give {held.size}")
            return Subspace(name, held.columns, writer, positional)
        start = sum(spaces[0].size for spaces in self._spaces.values())
        if size == 0:
            raise InputError(f"the subspace {name!r} would be empty; check its slice or table")
        if start + size > MAX_WIDTH:
            raise InputError(
                f"the residual stream would be wider than the limit of {MAX_WIDTH:,} at "
                f"{name!r}; use a smaller task"
            )
        return Subspace(name, slice(start, start + size), writer, positional)

    def _add(self, part: Part) -> Signal:
        name, step = part.space.name, part.space.step
        for signal in part.inputs.values():
            self._require_current(signal, step, f"the part that writes {name!r}")
        self._reads += sum(len(signal.reads) for signal in part.inputs.values())
        if self._reads > MAX_READS:
            raise InputError(
                f"the circuit would pass the limit of {MAX_READS:,} edges at {name!r}; use fewer "
                "steps or heads"
            )
        self._numbers += part.numbers
        refuse_many_parameters(self._numbers, "at least ")
        for read in {space.name for signal in part.inputs.values() for space in signal.reads}:
            self._last_read[read] = max(step, self._last_read.get(read, 0))
        self._parts.append(part)
        self._spaces.setdefault(name, []).append(part.space)
        return self[name]


def _positional(inputs: Mapping[str, Signal]) -> bool:
    return all(space.positional for signal in inputs.values() for space in signal.reads)
