"""Frozen, validated settings, and the reading of files that people type."""

import codecs
import json
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from .errors import InputError, suggest

MAX_CONFIG_BYTES = 1_000_000

_NUMBERS = (int, float, int | None, float | None)


class Settings(BaseModel):
    """A group of settings that refuses unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_what_pydantic_would_hide(cls, data: Any) -> Any:
        for key, value in data.items() if isinstance(data, Mapping) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}; {suggest(str(key), cls.model_fields)}")
            if isinstance(value, bool) and cls.model_fields[key].annotation in _NUMBERS:
                raise ValueError(f"{key} must be a number, got {str(value).lower()}")
        return data

    @classmethod
    def parse(cls, data: Any, source: str) -> Self:
        """Validate `data`, or raise one line that names `source` and the first fault."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise InputError(f"{source}: {describe_fault(error)}") from None


def describe_fault(error: ValidationError) -> str:
    fault = error.errors()[0]
    where = ".".join(str(part) for part in fault["loc"])
    if fault["type"] == "missing":
        return f"{where} is missing; add it"
    if fault["type"] == "value_error":
        message = str(fault["ctx"]["error"])
    elif fault["type"] == "model_type":
        message = f"expected a table of settings, got {fault['input']!r:.60}"
    else:
        message = f"{fault['msg'][0].lower()}{fault['msg'][1:]}, got {fault['input']!r:.60}"
    return f"{where}: {message}" if where else message


def read_text(path: Path, max_bytes: int = MAX_CONFIG_BYTES) -> str:
    try:
        with path.open("rb") as file:
            return decode_text(file.read(max_bytes + 1), str(path), max_bytes)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def decode_text(raw: bytes, source: str, max_bytes: int) -> str:
    """UTF-8, or UTF-16 by its byte-order mark, with every line ending as a newline."""
    if len(raw) > max_bytes:
        raise InputError(f"{source} is larger than the limit of {max_bytes:,} bytes")
    is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{source} is not UTF-8 text; save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None


def read_json(path: Path, max_bytes: int = MAX_CONFIG_BYTES) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        table: dict[str, Any] = {}
        for key, value in pairs:
            if key in table:
                raise InputError(f"{path} sets {key!r} twice; keep one")
            table[key] = value
        return table

    try:
        return json.loads(read_text(path, max_bytes), object_pairs_hook=without_repeats)
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
