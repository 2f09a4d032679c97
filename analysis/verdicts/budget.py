"""How much of a probe a model's size allows. It follows from sizes, never from a clock."""

from dataclasses import dataclass
from typing import Literal, Self

from iclprobe.trained_models.base.errors import InputError, require_count
from iclprobe.trained_models.base.intervals import MAX_PROMPTS, MIN_PROMPTS
from iclprobe.trained_models.base.memory import require_memory
from iclprobe.trained_models.network.architecture import Architecture
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.tasks import Task, require_patching

Map = Literal["full", "coarse", "none"]
"""The patching map. `coarse` has the residual stream in every region, and heads in the last."""

USUAL_PROMPTS = 1024

# In floating-point operations, of which one core does about 5e10 a second.
_SAMPLE_WORK = 5e11
"""One run of a sample. A probe makes about twenty, and a few more for each head with a pattern."""
MAP_WORK = 8e12

_MAX_PROMPTS_TIMES_HEADS = 1_000_000
"""Each head's scores are kept for each prompt, for the intervals: about 1 KB in all."""
_BYTES_PER_WEIGHT = 32
"""Scoring holds about four copies of each attention weight, in float64."""
_SHOWCASE_PROMPTS = 512
_FACTOR = 4
"""Behaviour is cheap, and gets this many times the prompts. The maps get as many times fewer."""


@dataclass(frozen=True)
class Budget:
    prompts: int
    map: Map = "full"

    @classmethod
    def of(cls, model: Model, prompts: int | None = None, full: bool = False) -> Self:
        """`prompts` and `full` override what the size would choose."""
        usual = USUAL_PROMPTS
        while usual > MIN_PROMPTS and usual * work_per_prompt(model) > _SAMPLE_WORK:
            usual //= 2
        wanted, own = usual if prompts is None else prompts, cls(usual)
        if full or (usual == USUAL_PROMPTS and _map_work(model, own) <= MAP_WORK):
            return cls(wanted)
        coarse = _map_work(model, cls(usual, "coarse")) <= MAP_WORK
        return cls(wanted, "coarse" if coarse else "none")

    @property
    def is_full(self) -> bool:
        """Otherwise groups are not pruned, and nothing is run for the sake of a second opinion."""
        return self.map == "full"

    @property
    def map_prompts(self) -> int:
        return max(MIN_PROMPTS, self.prompts // _FACTOR)

    @property
    def behaviour_prompts(self) -> int:
        return self.prompts * (_FACTOR if self.is_full else 1)

    @property
    def showcase_prompts(self) -> int:
        return _SHOWCASE_PROMPTS if self.is_full else min(_SHOWCASE_PROMPTS, self.prompts)


def require_probe_limits(name: str, shape: Architecture, prompts: int) -> None:
    require_count("prompts", prompts, MIN_PROMPTS, MAX_PROMPTS)
    if prompts > (most := _MAX_PROMPTS_TIMES_HEADS // len(shape.heads)):
        raise InputError(f"with {name}'s many heads, prompts must be at most {most:,}")


def require_probe_memory(task: Task, shape: Architecture, prompts: int) -> None:
    """A condition has two samples with their counterfactuals, and behaviour's is made too."""
    held = 2 * len(task.conditions) * (1 + len(task.counterfactuals))
    require_patching(task, prompts, MIN_PROMPTS, copies=held + 2 * _FACTOR)
    # Prompts are scored in chunks, but no chunk is smaller than one prompt.
    what = f"the attention of {len(shape.heads):,} heads on a prompt of {task.length:,} tokens"
    needed = _BYTES_PER_WEIGHT * len(shape.heads) * task.length**2
    require_memory(needed, what, "use shorter prompts, or a smaller model")


def work_per_prompt(model: Model) -> int:
    shape, length = model.shape, model.task.length
    mixed = shape.n_heads * shape.d_head
    per_token = (
        shape.d_model * (4 * mixed + (2 + shape.gated_mlp) * shape.mlp_width) + 2 * mixed * length
    )
    return 2 * shape.n_layers * length * per_token


def _map_work(model: Model, budget: Budget) -> float:
    """Under hooks every patch is a whole run. Fused, it is part of one, or of one position."""
    shape, task = model.shape, model.task
    anywhere, at_the_end = (0.2, 1 / task.length) if model.is_fused else (1, 1)
    if budget.is_full:
        nodes = 2 + 2 * (shape.n_heads + (shape.n_heads > 1))
        runs = anywhere * nodes * len(task.regions)
    else:
        runs = anywhere * len(task.regions) + at_the_end * shape.n_heads
    pairs = budget.map_prompts * len(task.conditions) * len(task.counterfactuals)
    return shape.n_layers * runs * pairs * work_per_prompt(model)
