"""Named constructions, which are built from a line such as `NAME,key=value`."""

import inspect
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from pydantic import create_model

from iclprobe.trained_models.base.errors import InputError, called, require_known
from iclprobe.trained_models.base.settings import Settings
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.tasks.specs import split_spec

PREFIX = "construction:"


class Construction(Settings):
    """The parameters that may follow a construction's name. Its docstring is its line in a list."""

    @abstractmethod
    def build(self, name: str) -> Model: ...


Catalogue = Mapping[str, type[Construction] | Callable[..., Model]]
"""A plain function's parameters are the construction's."""


def build(spec: str, catalogue: Catalogue) -> Model:
    kind = spec.partition(",")[0].strip()
    require_known("construction", kind, catalogue)
    source, maker = PREFIX + kind, catalogue[kind]
    _, given = split_spec(spec, source)
    if isinstance(maker, type) and issubclass(maker, Construction):
        construction = maker.parse(given, source)
        try:
            return construction.build(PREFIX + spec)
        except InputError as error:
            raise InputError(f"{source}: {error}") from None
    parameters = called(source, _parameters, maker).parse(given, source)
    if not isinstance(model := called(source, maker, **dict(parameters)), Model):
        raise InputError(f"{source} gives a {type(model).__name__}; return a Model")
    return replace(model, name=PREFIX + spec)


def _parameters(function: Callable[..., object]) -> type[Settings]:
    """Typed text takes a parameter's annotated type, or else that of its default."""
    fields: dict[str, Any] = {}
    for name, own in inspect.signature(function, eval_str=True).parameters.items():
        default = ... if own.default is own.empty else own.default
        guess = type(default) if isinstance(default, int | float) else Any
        fields[name] = (guess if own.annotation is own.empty else own.annotation, default)
    return create_model("Parameters", __base__=Settings, **fields)
