"""A model: a config and weights, which runs fused or under TransformerLens hooks."""

import hashlib
import zlib
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from math import ceil
from typing import Any, Self, TypeVar, cast

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ..base.devices import resolve_device, usual_modes
from ..base.errors import InputError, called, require_known
from ..base.seeds import stream
from ..tasks import Batch, Task
from ..tasks.prompts.task import PromptTask
from .architecture import Architecture
from .config import Config
from .forward import Network
from .padding import Padding
from .parts import Weights, readout

Hooks = Sequence[tuple[str, Callable[..., Tensor | None]]]
"""TransformerLens hook names, each with its function."""

Built = TypeVar("Built")
Predictor = Callable[[Batch], Tensor]
_CHUNK_BYTES, _MAX_CHUNK_BYTES = 64 * 2**20, 2**30
_MAX_CHECKED_PARAMETERS = 5_000_000


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A transformer for one task. `weights` have `HookedTransformer`'s names and shapes."""

    config: Config
    weights: Weights
    name: str = "model"
    reference: str | Predictor = field(default="ideal", kw_only=True)
    """What an effect is a share of; see `against`."""
    _derived: dict[str, Any] = field(default_factory=dict, init=False)
    _on_use: list[Callable[[], None]] = field(default_factory=list, init=False)
    """Called whenever it is about to run."""

    def __post_init__(self) -> None:
        check_shapes(self.shape, self.weights)
        for name, weight in self.weights.items():
            if weight.dtype != self.dtype or self.dtype not in (torch.float32, torch.float64):
                raise InputError(
                    f"{name} is {weight.dtype}; store all weights as float32 or float64"
                )
            if not weight.isfinite().all():
                raise InputError(
                    f"{name} holds NaN or infinite values; use a run that did not diverge"
                )
        self._leave_inference_mode()

    def _leave_inference_mode(self) -> None:
        """No gradient could be taken through weights that were made in it."""
        if self.is_fused and any(weight.is_inference() for weight in self.weights.values()):
            with usual_modes():
                vars(self)["weights"] = {name: w.clone() for name, w in self.weights.items()}

    @property
    def task(self) -> Task:
        return self.config.task

    @property
    def shape(self) -> Architecture:
        return self.config.model

    @property
    def device(self) -> torch.device:
        return self.weights["embed.W_E"].device

    @property
    def dtype(self) -> torch.dtype:
        return self.weights["embed.W_E"].dtype

    @property
    def is_fused(self) -> bool:
        """False for a wrapped model that runs under hooks only, and so has no `weights`."""
        return True

    @property
    def parameters(self) -> int:
        """Of the original, for a wrapped model: its copy may lack most of the vocabulary."""
        return (self.config.training or {}).get("original_parameters") or self.shape.parameters

    @property
    def origin(self) -> str:
        """How a wrapped or imported model got here, in a sentence or two."""
        return str((self.config.training or {}).get("origin", ""))

    def head_writers(self, layer: int) -> Float[Tensor, "head d_head model"]:
        """The layer's `W_O`, which a model that runs under hooks only has too."""
        return self.weights[f"blocks.{layer}.attn.W_O"]

    def require_fused(self) -> None:
        """Refuse at once where the first use of the weights would."""
        len(self.weights)

    def derived(self, name: str, build: Callable[[], Built], also: object = None) -> Built:
        """Something that is built from the weights, and kept until they or `also` change."""
        for check in self._on_use:
            check()
        state = self._state(), also
        if self._derived.get(name, [None])[0] != state:
            # It is kept, so it must serve gradients whatever the first caller's mode.
            with usual_modes(), torch.no_grad():
                # With the tensors, or a new one could be given the id of one that was freed.
                self._derived[name] = state, build(), self._tensors()
        return cast(Built, self._derived[name][1])

    def _tensors(self) -> list[Tensor]:
        return list(self.weights.values())

    def _state(self) -> list[object]:
        weights = self._tensors()
        state: list[object] = [(id(own), own.is_inference() or own._version) for own in weights]
        if self.device.type == "cpu" and self.shape.parameters <= _MAX_CHECKED_PARAMETERS:
            # An edit through `.data` leaves the version as it was.
            state += [zlib.crc32(own.detach().numpy().tobytes()) for own in weights]
        return state

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_derived": {}, "_on_use": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._leave_inference_mode()

    @property
    def network(self) -> Network:
        return self.derived(
            "network", lambda: Network(self.shape, self.weights, self.config.attention)
        )

    @usual_modes()
    def to(self, device: str | None = None, dtype: torch.dtype | None = None) -> Self:
        target = self.device if device is None else resolve_device(device)
        moved = {name: weight.to(target, dtype, copy=True) for name, weight in self.weights.items()}
        return replace(self, weights=moved)

    def against(self, reference: str | Predictor) -> Self:
        """The same model, with effects measured as a share of another change than the ideal one.

        `reference` is `model` for the model's own change, the name of one of the task's
        estimators, or a function from a batch to its predictions (batch, example).

        >>> probe(load("regression-linear").against("least-squares"))
        """
        batch = self.task.sample(8, stream(0), self.task.conditions[0])
        if not (callable(reference) and self.task.ideal_has_a_size):
            names = ["ideal"] * self.task.ideal_has_a_size + ["model", *self.task.estimators(batch)]
            require_known("reference", str(reference), names)
        else:
            found, again = (called("the reference", reference, batch) for _ in range(2))
            if not (torch.is_tensor(found) and found.shape == batch.targets.shape):
                raise InputError(
                    "the reference must give a tensor of shape (batch, example) = "
                    f"{tuple(batch.targets.shape)}"
                )
            if not torch.allclose(found[:, -1], again[:, -1]):
                raise InputError(
                    "the reference gives NaN, or other predictions each time; make it a function "
                    "of the batch alone"
                )
        model = copy(self)
        vars(model).update(reference=reference, _derived=self._derived, _on_use=self._on_use)
        return model

    @property
    def reference_name(self) -> str:
        """As it stands in a sentence."""
        if callable(self.reference):
            return f"the estimator {getattr(self.reference, '__name__', 'that was given')}"
        own = {"ideal": self.task.ideal_name, "model": "the model itself"}
        return own.get(self.reference, f"the estimator {self.reference}")

    @property
    def has_estimator(self) -> bool:
        """Whether it is held to an estimator, in place of the ideal predictor."""
        return self.reference not in ("ideal", "model")

    def wanted(self, batch: Batch) -> Float[Tensor, "batch example"]:
        """The predictions that it is held to: its reference estimator's, or else the ideal."""
        if callable(self.reference):
            return self.reference(batch).detach().cpu().double()
        if self.has_estimator:
            return self.task.estimators(batch)[self.reference]
        return self.task.ideal(batch)

    @usual_modes()
    def hooked(self) -> Any:
        """A new TransformerLens model with a copy of the weights. Call it on `encode(batch)`.

        It is a `HookedTransformer` on 3.9, and a native `TransformerBridge` on 4.x.
        """
        from .lens import build

        return build(self.shape, self.weights, self.config.attention)

    @property
    def _hooked(self) -> Any:
        return self.derived("hooked", self.hooked)

    def encode(self, batch: Batch) -> Float[Tensor, "batch pos feature"]:
        return self.config.encoding.encode(self.task, batch).to(self.device, self.dtype)

    @property
    def bytes_per_prompt(self) -> int:
        """Of a run's activations."""
        return self.shape.activations(self.task.length) * self.dtype.itemsize

    @property
    def chunk_size(self) -> int:
        """How many prompts to run at once, so that memory does not grow with their number."""
        # Every run reads all the weights, so a large model is slow on a few prompts at a time.
        room = min(max(_CHUNK_BYTES, 8 * self.shape.parameters), _MAX_CHUNK_BYTES)
        return max(1, room // self.bytes_per_prompt)

    def chunks(self, prompts: int, size: int | None = None) -> list[slice]:
        """Even parts of so many prompts, of at most `size`."""
        some = max(1, prompts)  # No prompts are one empty part.
        size = ceil(some / ceil(some / (size or self.chunk_size)))
        return [slice(at, min(at + size, prompts)) for at in range(0, some, size)]

    def in_chunks(
        self, prompts: int, compute: Callable[[slice], Tensor], size: int | None = None
    ) -> Tensor:
        """The rows that `compute` gives for each chunk of the prompts, joined.

        They go straight into place: a small tensor kept from each chunk would fragment the heap.
        """
        start, *later = self.chunks(prompts, size)
        first = compute(start)
        joined = first.new_empty(prompts, *first.shape[1:])
        joined[start] = first
        for chunk in later:
            joined[chunk] = compute(chunk)
        return joined

    def outputs(
        self, batch: Batch, hooks: Hooks | None = None
    ) -> Float[Tensor, "batch read output"]:
        """The outputs at the readout positions. With `hooks`, they come from TransformerLens."""
        inputs, positions = self.encode(batch), list(self.task.readout_positions)
        if hooks is None and self.is_fused:
            return self.network.padded(batch.padding)(inputs, positions)
        if batch.padding is None:
            return self._under_hooks(inputs, hooks or (), torch.tensor([positions]))
        padding = Padding(batch.padding)
        hooks = [(name, padding.on_grid(name, hook)) for name, hook in hooks or ()]
        return self._under_hooks(padding.packed(inputs), hooks, padding.positions[:, positions])

    def _under_hooks(self, inputs: Tensor, hooks: Hooks, read: Int[Tensor, "rows read"]) -> Tensor:
        outputs = self._hooked.run_with_hooks(inputs, fwd_hooks=list(hooks))
        return outputs[torch.arange(len(inputs))[:, None], read]

    def read(
        self, outputs: Float[Tensor, "*stack batch read output"], batch: Batch
    ) -> Float[Tensor, "*stack batch read"]:
        """The predictions in some outputs, in float64 on the CPU."""
        if isinstance(task := self.task, PromptTask) and task.metric == "kl":
            every = partial(task.batch, torch.arange(task.rows))
            # A live model can change unseen: through `.data`, or what one of its hooks reads.
            sample = None if self.is_fused else digest({"": self.logits(every()[:1])})
            intact = self.derived("intact", lambda: self.logits(every()).log_softmax(-1), sample)
            batch = replace(batch, hidden={**batch.hidden, "intact": intact[batch.hidden["row"]]})
        # A user's task may count its axes from the front, or spread one read over all examples.
        each = [task.read_predictions(own, batch) for own in outputs[None].flatten(0, -4)]
        return (
            torch.stack(each)[..., -outputs.shape[-2] :].reshape(outputs.shape[:-1]).cpu().double()
        )

    def reader(self, batch: Batch) -> Callable[[Tensor], Tensor]:
        """From the final stream to the predictions. A logit difference needs few of the logits."""
        if not (isinstance(self.task, PromptTask) and self.task.metric == "logit-difference"):
            unembed = self.network.unembed
            return lambda final: self.read(unembed(final), batch)
        tokens, signs = batch.hidden["answers"], batch.hidden["signs"].to(self.device, self.dtype)
        names = ("unembed.W_U", "unembed.b_U")
        contrasts = {name: (self.weights[name][..., tokens] * signs).sum(dim=-1) for name in names}
        each = readout(self.shape, {**self.weights, **contrasts})
        return lambda final: each(final).diagonal(dim1=-3, dim2=-1).mT.cpu().double()

    @usual_modes()
    @torch.no_grad()
    def logits(self, batch: Batch) -> Float[Tensor, "batch read output"]:
        return self.in_chunks(len(batch), lambda rows: self.outputs(batch[rows]))

    @usual_modes()
    @torch.no_grad()
    def predict(self, batch: Batch) -> Float[Tensor, "batch example"]:
        """The prediction at each example, in float64 on the CPU."""
        return self.in_chunks(len(batch), lambda at: self.read(self.outputs(batch[at]), batch[at]))

    def fingerprint(self) -> str:
        return digest(self.weights)

    def __repr__(self) -> str:
        shape = self.shape
        size = f"layers={shape.n_layers}, heads={shape.n_heads}, width={shape.d_model}"
        return f"Model({self.name!r}, task={self.task.name!r}, {size})"


def digest(weights: Weights) -> str:
    """SHA-256 of the weights' names and bytes, in order of name."""
    total = hashlib.sha256()
    for name in sorted(weights):
        total.update(name.encode())
        flat = weights[name].detach().cpu().clone(memory_format=torch.contiguous_format).flatten()
        total.update(flat.view(torch.uint8).numpy().tobytes())
    return total.hexdigest()


def check_shapes(shape: Architecture, weights: Weights) -> None:
    def listed(names: list[str]) -> str:
        return repr(names[0]) + (f" and {len(names) - 1} more" if len(names) > 1 else "")

    expected = shape.shapes()
    remedy = "use the config that these weights were saved with"
    if missing := [name for name in expected if name not in weights]:
        raise InputError(f"the weights lack {listed(missing)}; {remedy}")
    if extra := [name for name in weights if name not in expected]:
        raise InputError(f"the config has no place for {listed(extra)}; {remedy}")
    for name, weight in weights.items():
        if weight.shape != expected[name]:
            raise InputError(
                f"{name} has shape {tuple(weight.shape)}, but the config implies "
                f"{expected[name]}; {remedy}"
            )
