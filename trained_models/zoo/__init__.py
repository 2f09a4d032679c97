"""The shipped recipes (`NAME.toml`) and the models trained from them (`NAME/`)."""

from pathlib import Path

from ..loading.checkpoint import CONFIG

_FOLDER = Path(__file__).parent


def recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_FOLDER.glob("*.toml"))}


def checkpoints() -> dict[str, Path]:
    return {name: _FOLDER / name for name in recipes() if (_FOLDER / name / CONFIG).exists()}
