"""The built-in constructions by name."""

from collections.abc import Mapping

from iclprobe.trained_models.base.errors import InputError, require_known
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.tasks.specs import split_spec

from .regression import named as statisticians
from .retrieval import named as retrieval
from .segmentation import likelihood as segmentation

_CATALOGUE = {**retrieval.CATALOGUE, **statisticians.CATALOGUE, **segmentation.CATALOGUE}
CONSTRUCTIONS: Mapping[str, str] = {name: about for name, (_, about) in _CATALOGUE.items()}


def construct(spec: str) -> Model:
    """Build a construction from its name and parameters, such as `s-sparse,m=8,sparsity=3`."""
    kind = spec.partition(",")[0].strip()
    require_known("construction", kind, _CATALOGUE)
    source = f"construction:{kind}"
    _, given = split_spec(spec, source)
    construction = _CATALOGUE[kind][0].parse(given, source)
    try:
        return construction.build(f"construction:{spec}")
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
