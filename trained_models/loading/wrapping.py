"""`wrap`: a live TransformerLens model as a `Model`, on our own forward pass if that equals it."""

import warnings
from collections.abc import Callable
from importlib.metadata import version
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from ..base.devices import usual_modes
from ..base.errors import InputError, require_known
from ..base.seeds import stream
from ..network.architecture import Architecture
from ..network.config import FORMAT, Config
from ..network.hooks import HOOKS
from ..network.model import Model
from ..tasks.prompts.task import PromptTask
from ..tasks.specs import AnyTask, as_prompts, as_task
from . import hugging_face
from .copying import Behaviour, NotCovered, equal_copy, sizes_of
from .live import Forward, HookedModel, Live, Unavailable

_PROMPTS = 8


@usual_modes()
def wrap(
    model: Any,
    task: AnyTask,
    *,
    forward: Forward | None = None,
    name: str | None = None,
    engine: str = "auto",
) -> Model:
    """Your `HookedTransformer` or `TransformerBridge`, ready to be probed on `task`.

    `model` is left as it was. If the fused engine reproduces its outputs and attention on the
    task's prompts, the result holds a copy of the weights; otherwise it runs `model` itself under
    hooks. `is_fused` says which, and `origin` why. A bridge around a Hugging Face model is also
    held to what Hugging Face's own code computes. With `engine="hooks"` no copy is made.

    `forward` calls `model` in your own way. It takes the prompts' values (batch, position,
    channel), or token ids for a task in text, and returns (batch, position, output).
    """
    require_known("engine", engine, ("auto", "hooks"))
    live = Live(model, as_prompts(task) or as_task(task), forward)
    comparable = forward is None and live.ids is not None and live.sample.dtype.itemsize >= 4
    name = name or str(getattr(model.cfg, "model_name", None) or "model")
    found = wrapped(live, name, hugging_face.rebuilt(model) if comparable else None, engine)
    if found.is_fused:
        found._on_use.append(_watching(live, name))
    return found


def _watching(live: Live, name: str) -> Callable[[], None]:
    """Warns once the original has changed. It does not keep the original's weights alive."""

    def state(part: Any) -> object:
        if isinstance(part, Tensor):
            return part.is_inference() or part._version
        return tuple(part._forward_hooks)

    seen = [(ref(part), state(part)) for part in (*live.module.parameters(), *live.points.values())]

    def check() -> None:
        if any((part := kept()) is not None and state(part) != then for kept, then in seen):
            seen.clear()
            warnings.warn(
                f"{name} has changed since it was wrapped, and this is a copy from before; wrap "
                'it again, or with engine="hooks" to follow its changes',
                stacklevel=1,
            )

    return check


def wrapped(live: Live, name: str, original: Any, engine: str = "auto") -> Model:
    """`original` is the Hugging Face model that the live one stands for, or None."""
    model = _checked(live, name, original, engine)
    return model.against("model") if isinstance(model.task, PromptTask) else model


def _checked(live: Live, name: str, original: Any, engine: str) -> Model:
    task, module = live.task, live.module
    samples = [task.sample(_PROMPTS, stream(0, "wrap", c), c) for c in task.conditions]
    values = torch.cat([batch.values for batch in samples])
    seen = _observe(live, values)
    if isinstance(task, PromptTask) and task.grid.padding.any() and seen.patterns.triu(1).any():
        raise InputError(
            f"{name} is bidirectional, so it would see the padding of the shorter prompts; give "
            "prompts of one length in tokens"
        )
    truth, standing = _truth(live, values, seen, original)
    source, notes = f"This is a {type(module).__name__}", f"{standing}{_processing(module)}"
    counted = module if original is None else original
    size = {"original_parameters": sum(weight.numel() for weight in counted.parameters())}
    try:
        if engine == "hooks":
            raise NotCovered("that was asked for")
        copy, gap = equal_copy(live, values, truth)
    except NotCovered as reason:
        if not truth.equals(seen):
            raise _misread(live, truth, seen, f"and {reason}") from None
        _require_working_hooks(live, values[:1], str(reason))
        origin = f"{source}, run under plain hooks because {reason}. {notes}"
        shape = Architecture.model_construct(**sizes_of(live, seen))
        config = Config.model_construct(
            format=FORMAT, task=task, model=shape, training=size | {"origin": origin}
        )
        refusal = (
            f"{name} runs under plain hooks because {reason}, and edges, circuits, fitted probes "
            "and saving need the fused engine; use probe, patch, ablate or interchange"
        )
        return HookedModel(config, Unavailable(refusal), name, live=live)
    rounding = "" if gap <= 1e-4 else ", which is as near as this model's rounding allows"
    origin = (
        f"{source}, copied to the fused engine, whose outputs and attention on {len(values)} "
        f"prompts are within {gap:.0e} of the original's{rounding}. {notes}"
    )
    if live.ids is not None:
        origin += f" The copy reads only the {len(live.ids):,} tokens that the task uses."
    config = copy.config.model_copy(update={"training": size | {"origin": origin}})
    return Model(config, copy.weights, name)


def _truth(live: Live, values: Tensor, seen: Behaviour, original: Any) -> tuple[Behaviour, str]:
    """What the result must compute, and a sentence on how that stands to Hugging Face's code."""
    if original is None:
        is_bridge = hugging_face.inside(live.module) is not None
        return seen, "It was not compared with Hugging Face's own code. " * is_bridge
    truth = hugging_face.behaviour_of(original, live, values, seen)
    if truth.equals(seen):
        return truth, "The original is what Hugging Face's own code computes. "
    # Either the bridge is wrong, or the user has changed it. A new one tells which.
    fresh = Live(hugging_face.bridged(original, live.module.tokenizer), live.task, None)
    if truth.equals(unchanged := _observe(fresh, values)):
        return seen, "Your hooks or edits make it differ from Hugging Face's own model. "
    if not unchanged.equals(seen):
        raise _misread(live, truth, unchanged, "so your hooks or edits cannot be followed")
    return truth, (
        "The original is what Hugging Face's own code computes, and TransformerLens's bridge "
        "computes something else. "
    )


def _misread(live: Live, truth: Behaviour, seen: Behaviour, consequence: str) -> InputError:
    return InputError(
        f"TransformerLens {version('transformer-lens')} computes another function than Hugging "
        f"Face does for this {_family(live)} (they differ by {truth.gaps(seen).max():.0e}), "
        f"{consequence}; try a newer TransformerLens, or another model"
    )


def _observe(live: Live, values: Tensor) -> Behaviour:
    seen: list[Tensor] = []
    layers, length = len(live.module.blocks), live.task.length
    names = [f"blocks.{layer}.{HOOKS['pattern']}" for layer in range(layers)]
    hooks = [(name, lambda pattern, hook: seen.append(pattern.clone())) for name in names]
    outputs = live.attempt(live.encode(values), hooks)
    expected = (len(values), live.module.cfg.n_heads, length, length)
    if [tuple(pattern.shape) for pattern in seen] != [expected] * layers:
        raise InputError(
            f"a run did not give one attention pattern of {length} by {length} in each of the "
            f"model's {layers} layers; call it once, with a token for each of the task's"
        )
    if not live.without_overflow(outputs).isfinite().all():
        raise InputError("the model gives NaN or infinite outputs; use one that did not diverge")
    return Behaviour(outputs, torch.stack(seen), live.ids is not None)


def _require_working_hooks(live: Live, values: Tensor, uncovered: str) -> None:
    """Some hooks only show an activation. A patch there would silently have no effect."""
    last, inputs = len(live.module.blocks) - 1, live.encode(values)
    for component, hook_name in HOOKS.items():
        if component != "mlp" or not live.module.cfg.attn_only:
            name = f"blocks.{last}.{hook_name}"
            if not live.attempt(inputs, [(name, lambda x, hook: x * torch.nan)]).isnan().any():
                raise InputError(
                    f"this {_family(live)} ignores edits at {name}, and cannot be copied because "
                    f"{uncovered}; use shorter prompts if it has a local window, or on "
                    "TransformerLens 3.9 load it by its hub name with HookedTransformer."
                    "from_pretrained_no_processing, and pass that to iclprobe.wrap"
                )


def _family(live: Live) -> str:
    network = hugging_face.inside(live.module)
    return type(live.module if network is None else network).__name__


def _processing(model: Any) -> str:
    """iclprobe folds and centres nothing, but TransformerLens may have on loading."""
    if getattr(model, "_weights_processed", False):
        return "TransformerLens had processed its weights (compatibility mode); iclprobe did not."
    if getattr(model.cfg, "original_architecture", None) and not hasattr(model, "original_model"):
        return "TransformerLens may have processed its weights on loading; iclprobe did not."
    return "Its weights were not processed."
