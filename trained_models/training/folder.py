"""Which files in a run's folder are the run's own, going by what it recorded there."""

import hashlib
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from ..base.errors import InputError
from ..base.files import refuse_foreign
from ..base.memory import is_out_of_memory
from ..base.settings import read_json
from ..loading.checkpoint import CONFIG, RESUME, WEIGHTS, holds_checkpoint
from .recipe import Recipe

CURVE, SNAPSHOTS = "curve.csv", "snapshots"
_CURVE_START = b"step,condition,loss,ideal_loss,excess,learned"
_STATE_START = re.compile(rb"PK.{,200}recipe.{,20}seed.{,40}attention", re.DOTALL)


def snapshot_folder(folder: Path, step: int) -> Path:
    return folder / SNAPSHOTS / f"step-{step:06d}"


def read_state(path: Path) -> dict[str, Any]:
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
        if state.keys() >= {"recipe", "learner", "curve", "seconds"}:
            return dict(state)
    except Exception as error:  # A damaged file can raise almost anything.
        if isinstance(error, PermissionError) or is_out_of_memory(error):
            raise
    if _opens_as_a_state(path):
        raise InputError(f"{path} is damaged; start again with --overwrite")
    raise InputError(f"{path} is damaged, or was not written by iclprobe; move it, and start again")


def weights_digest(folder: Path) -> str:
    """Empty if it holds no checkpoint."""
    with suppress(FileNotFoundError), (folder / WEIGHTS).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() * holds_checkpoint(folder)
    return ""


def _opens_as_a_state(path: Path) -> bool:
    """So that one which was cut short is still known for ours."""
    with path.open("rb") as file:
        return bool(_STATE_START.match(file.read(512)))


@dataclass(frozen=True)
class EarlierRun:
    """The run in `folder`, as its resume state records it, or else its checkpoint."""

    folder: Path
    recipe: Any
    """As stored, since its task may be unknown here. None if the folder holds no run."""
    saved_step: int | None = None
    """None unless the run is unfinished."""

    @classmethod
    def of(cls, folder: Path) -> Self:
        if not os.path.lexists(folder / RESUME):
            return cls(folder, _record(folder).get("recipe"))
        try:
            state = read_state(folder / RESUME)
        except InputError:
            if not _opens_as_a_state(folder / RESUME):
                raise
            record = _record(snapshot_folder(folder, 0)) or _record(folder)
            return cls(folder, record.get("recipe"), 0)
        return cls(folder, state["recipe"], state["learner"]["step"])

    def refuse_foreign_files(self, recipe: Recipe) -> None:
        """Even under --overwrite, a run of `recipe` replaces only what iclprobe wrote."""
        snapshots = self._snapshots(recipe.model_dump())
        checkpoints = (self.folder, *snapshots.values())
        wanted = [at / name for at in checkpoints for name in (CONFIG, WEIGHTS)]
        own = {*self._results(), *self._leftovers()}
        others = [path for path in (*wanted, self.folder / CURVE) if path not in own]
        refuse_foreign(others, f"iclprobe for a run in {self.folder}")

    def clear(self) -> None:
        """Make way for a new run. The checkpoint and curve stay until that has its own."""
        for path in self._leftovers():
            if path.parent == self.folder or not path.parent.is_symlink():
                path.unlink(missing_ok=True)
        for emptied in (*self._snapshots(self.recipe).values(), self.folder / SNAPSHOTS):
            with suppress(OSError):
                emptied.rmdir()

    def _results(self) -> list[Path]:
        names = [CONFIG, WEIGHTS] * holds_checkpoint(self.folder)
        # A trained model that was saved here has a recipe too, but came without a curve.
        with suppress(OSError), (self.folder / CURVE).open("rb") as curve:
            if self.recipe is not None and curve.read(len(_CURVE_START)) == _CURVE_START:
                names.append(CURVE)
        return [self.folder / name for name in names]

    def _leftovers(self) -> list[Path]:
        """Its snapshots, and any weights that it was stopped from giving a config."""
        found = []
        for step, at in self._snapshots(self.recipe).items():
            is_cut_short = self.saved_step is not None and not os.path.lexists(at / CONFIG)
            record = _record(at)
            is_own = record.get("step") == step and _agree(record.get("recipe"), self.recipe)
            if is_cut_short or is_own:
                found += [at / WEIGHTS, at / CONFIG]
        is_at_end = self.saved_step == schedule(self.recipe)[0]
        if is_at_end and not os.path.lexists(self.folder / CONFIG):
            found.append(self.folder / WEIGHTS)
        return found

    def _snapshots(self, recipe: Any) -> dict[int, Path]:
        """The folders that are there already, of the steps at which `recipe` takes a snapshot."""
        steps, every = schedule(recipe)
        numbers = (at.name.removeprefix("step-") for at in (self.folder / SNAPSHOTS).glob("step-*"))
        found = [int(number) for number in numbers if number.isdecimal()] if every else []
        return {n: snapshot_folder(self.folder, n) for n in found if n < steps and n % every == 0}


def _record(checkpoint: Path) -> dict[str, Any]:
    record = holds_checkpoint(checkpoint) and read_json(checkpoint / CONFIG).get("training")
    return record if isinstance(record, dict) else {}


def _agree(one: Any, other: Any) -> bool:
    """On the settings that both hold, since a run that a later version resumed has more."""
    if isinstance(one, dict) and isinstance(other, dict):
        return all(_agree(one[key], other[key]) for key in one.keys() & other.keys())
    return bool(one == other)


def schedule(recipe: Any) -> tuple[int, int]:
    """Its steps, and those between snapshots. Another tool's record may hold anything."""
    with suppress(KeyError, TypeError, ValueError):
        return int(recipe["training"]["steps"]), int(recipe["training"].get("snapshot_every", 0))
    return 0, 0
