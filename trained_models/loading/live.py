"""A TransformerLens model that belongs to the user: it is run under hooks, and never changed."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NoReturn, Self

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ..base.devices import resolve_device
from ..base.errors import InputError, describe_exception
from ..network.model import Hooks, Model, digest
from ..tasks import Batch, Task
from ..tasks.prompts.rows import Prompts
from ..tasks.prompts.task import PromptTask
from ..tasks.tokens import TokenTask
from .vocabulary import token_ids, tokenised

Forward = Callable[[Tensor], Tensor]

# TransformerLens removes hooks by level. Its own levels are positive, and a user's are None.
_OUR_LEVEL = -1
_LOOKUP_TABLES = ("transformer_lens.", "transformers.", "torch.nn.modules.sparse")


class Live:
    """A `HookedTransformer` or `TransformerBridge`, and the way to call it on a task's prompts."""

    def __init__(self, module: Any, task: Task | Prompts, forward: Forward | None) -> None:
        if not all(hasattr(module, name) for name in ("cfg", "blocks", "hook_dict")):
            raise InputError(
                f"a {type(module).__name__} has no TransformerLens hooks; pass a "
                "HookedTransformer or a TransformerBridge"
            )
        if len(places := {str(weight.device) for weight in module.blocks.parameters()}) > 1:
            raise InputError(
                f"the model's layers are spread over {' and '.join(sorted(places))}; "
                "move them to one device"
            )
        if isinstance(task, Prompts):
            task = tokenised(task, getattr(module, "tokenizer", None), module.cfg.d_vocab)
        if module.cfg.n_ctx < task.length:
            raise InputError(
                f"the model's context is {module.cfg.n_ctx} tokens, and the task's prompts have "
                f"{task.length}; shorten them"
            )
        self.module, self.task, self.points = module, task, dict(module.hook_dict)
        self.ids: Tensor | None = None
        self.answers: Tensor | slice = slice(None)
        if isinstance(task, PromptTask):
            self.ids = task.grid.ids
        elif isinstance(task, TokenTask):
            self.ids = token_ids(task, getattr(module, "tokenizer", None), module.cfg.d_vocab)
            self.answers = self.ids[: task.outputs]
        self.looks_up_tokens = forward is None and self.ids is not None
        self.forward = forward or self._usual_forward()

    @property
    def sample(self) -> Tensor:
        """A weight, for its device and type."""
        return next(self.module.blocks[0].parameters())

    def encode(self, values: Float[Tensor, "batch pos channel"]) -> Tensor:
        """Token ids for a task in symbols, and otherwise the values."""
        if self.ids is None:
            return values.to(self.sample)
        return self.ids[values[..., 0].long()].to(self.sample.device)

    @torch.no_grad()
    def run(
        self, inputs: Tensor, hooks: Hooks, read: Int[Tensor, "rows read"] | None = None
    ) -> Float[Tensor, "batch read output"]:
        """The outputs at each prompt's positions `read`, or else the task's readout positions."""
        read = torch.tensor([self.task.readout_positions]) if read is None else read
        cells, narrowed = (torch.arange(len(inputs))[:, None], read), []

        def narrow(_: Any, stream: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            """Logits over a whole vocabulary are costly, so they are made at `read` alone."""
            narrowed.append(True)
            return stream[0][cells], *stream[1:]

        with (
            self._evaluating(),
            self._hooked(hooks),
            self.module.unembed.register_forward_pre_hook(narrow)
            if self.looks_up_tokens
            else nullcontext(),
        ):
            outputs = self.forward(inputs)
        if not isinstance(outputs, Tensor) or outputs.ndim != 3 or len(outputs) != len(inputs):
            got = tuple(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
            raise InputError(f"the model gave {got}; return a tensor (batch, position, output)")
        if not narrowed and outputs.shape[1] != self.task.length:
            raise InputError(
                f"the model gave outputs at {outputs.shape[1]} positions; "
                f"return them at all {self.task.length}"
            )
        outputs = (outputs if narrowed else outputs[cells])[..., self.answers]
        return outputs.to(torch.promote_types(outputs.dtype, torch.float32))

    def without_overflow(self, outputs: Tensor) -> Tensor:
        """A sound model's activations can pass float16's largest number, 65,504."""
        if self.sample.dtype == torch.float16 and not outputs.isfinite().all():
            raise InputError(
                "the model overflows in float16, and gives NaN or infinite outputs; use float32"
            )
        return outputs

    def attempt(self, inputs: Tensor, hooks: Hooks) -> Float[Tensor, "batch read output"]:
        """`run`, for the first time: what the user's code raises becomes one line."""
        try:
            return self.run(inputs, hooks)
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"the model does not run on a {inputs.dtype} tensor of shape {tuple(inputs.shape)} "
                f"({type(error).__name__}: {describe_exception(error).split(': ', 1)[-1]}); "
                "pass a forward= that calls it as you do"
            ) from error

    def _usual_forward(self) -> Forward:
        if self.ids is not None:
            return self.module
        embed = getattr(self.module, "embed", None)
        embed = getattr(embed, "original_component", embed)
        if not type(embed).__module__.startswith(_LOOKUP_TABLES):
            return self.module
        if self.module.cfg.d_vocab != self.task.channels:
            raise InputError(
                f"the model looks up {self.module.cfg.d_vocab:,} tokens, and the task's are "
                f"{self.task.channels} real number(s) each; pass a forward= that runs it on them"
            )
        return self._on_features

    def _on_features(self, values: Tensor) -> Tensor:
        """A lookup table reads real values as `values @ W_E`, as it does one-hot ones."""
        blank = torch.zeros(values.shape[:2], dtype=torch.long, device=values.device)
        embedding = ("hook_embed", lambda _, hook: values @ self.module.embed.W_E)
        with self._hooked([embedding], before_the_users=True):
            return self.module(blank)

    @contextmanager
    def _hooked(self, hooks: Hooks, before_the_users: bool = False) -> Iterator[None]:
        with ExitStack() as stack:
            for name, function in hooks:
                if name not in self.points:
                    raise InputError(f"the model has no {name}, so it cannot be probed")
                stack.callback(self.points[name].remove_hooks, level=_OUR_LEVEL)
                self.points[name].add_hook(function, level=_OUR_LEVEL, prepend=before_the_users)
            yield

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """Without dropout. `eval()` and then `train()` would lose a mixture of modes."""
        roots = [self.module, getattr(self.module, "original_model", self.module)]
        training = [part for root in roots for part in root.modules() if part.training]
        try:
            for part in training:
                part.training = False
            yield
        finally:
            for part in training:
                part.training = True


@dataclass(frozen=True, eq=False)
class Unavailable(Mapping[str, Tensor]):
    """Stands where the weights would, so that whatever needs the fused pass refuses in one way."""

    refusal: str

    def _refuse(self, *arguments: object) -> NoReturn:
        raise InputError(self.refusal)

    __getitem__ = __iter__ = __len__ = _refuse


@dataclass(frozen=True, eq=False, repr=False)
class HookedModel(Model):
    """A model that the fused pass does not cover. `shape` gives its sizes, and nothing more."""

    live: Live = field(kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.weights, Unavailable) or self.task != self.live.task:
            raise InputError(f"{self.name} runs under hooks only: its weights and task are fixed")

    @property
    def is_fused(self) -> bool:
        return False

    @property
    def device(self) -> torch.device:
        return self.live.sample.device

    @property
    def dtype(self) -> torch.dtype:
        return self.live.sample.dtype

    def to(self, device: str | None = None, dtype: torch.dtype | None = None) -> Self:
        target = torch.empty(0, device=self.device if device is None else resolve_device(device))
        if target.device != self.device or dtype not in (None, self.dtype):
            raise InputError(f"{self.name} is your own live model; move it, and wrap it again")
        return self

    def _tensors(self) -> list[Tensor]:
        return list(self.live.module.parameters())

    def _state(self) -> list[object]:
        """The user may change its weights, or its hooks."""
        weights, points = self._tensors(), self.live.points.values()
        versions = [(id(own), own.is_inference() or own._version) for own in weights]
        return [*versions, *(tuple(point._forward_hooks) for point in points)]

    def head_writers(self, layer: int) -> Float[Tensor, "head d_head model"]:
        return self.live.module.blocks[layer].attn.W_O.detach()

    def hooked(self) -> Any:
        """The model that was wrapped, and not a copy."""
        return self.live.module

    def encode(self, batch: Batch) -> Tensor:
        return self.live.encode(batch.values)

    def _under_hooks(self, inputs: Tensor, hooks: Hooks, read: Int[Tensor, "rows read"]) -> Tensor:
        return self.live.without_overflow(self.live.run(inputs, hooks, read))

    def fingerprint(self) -> str:
        return digest(dict(self.live.module.named_parameters()))
