"""Test whether a transformer learns in context the way a theory says it could.

These names, and those of `iclprobe.tasks` and `iclprobe.weights`, are the public API. Everything
else is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .analysis.api import Comparison, Findings, compare, probe
    from .analysis.loading import load, train
    from .analysis.theory import Theory, roles_for
    from .circuits.discovery import Discovery, discover_circuit
    from .circuits.edges import ablate_edges, attribute, patch_edges
    from .circuits.interchange import interchange
    from .circuits.patching import ablate, patch
    from .circuits.subspace import subspace_interchange
    from .probes.linear import linear_probes
    from .probes.roles import CausalTest, Role
    from .probes.segment.prompts import Segmentation, segment
    from .trained_models.base.errors import InputError
    from .trained_models.loading.checkpoint import save
    from .trained_models.loading.wrapping import wrap
    from .trained_models.network.model import Model
    from .trained_models.network.sites import Edge, Site
    from .trained_models.tasks import Batch, Task

__all__ = [
    "Batch",
    "CausalTest",
    "Comparison",
    "Discovery",
    "Edge",
    "Findings",
    "InputError",
    "Model",
    "Role",
    "Segmentation",
    "Site",
    "Task",
    "Theory",
    "ablate",
    "ablate_edges",
    "attribute",
    "compare",
    "discover_circuit",
    "interchange",
    "linear_probes",
    "load",
    "patch",
    "patch_edges",
    "probe",
    "roles_for",
    "save",
    "segment",
    "subspace_interchange",
    "train",
    "wrap",
]

# Imported on first use, so that `iclprobe --help` does not wait for torch.
_HOMES = {
    "analysis.api": ("Comparison", "Findings", "compare", "probe"),
    "analysis.theory": ("Theory", "roles_for"),
    "analysis.loading": ("load", "train"),
    "circuits.discovery": ("Discovery", "discover_circuit"),
    "circuits.edges": ("ablate_edges", "attribute", "patch_edges"),
    "circuits.interchange": ("interchange",),
    "circuits.patching": ("ablate", "patch"),
    "circuits.subspace": ("subspace_interchange",),
    "probes.linear": ("linear_probes",),
    "probes.segment.prompts": ("Segmentation", "segment"),
    "probes.roles": ("CausalTest", "Role"),
    "trained_models.loading.checkpoint": ("save",),
    "trained_models.base.errors": ("InputError",),
    "trained_models.network.model": ("Model",),
    "trained_models.network.sites": ("Edge", "Site"),
    "trained_models.tasks": ("Batch", "Task"),
    "trained_models.loading.wrapping": ("wrap",),
}


def __getattr__(name: str) -> Any:
    if name in ("tasks", "weights"):
        return import_module(f"{__name__}.{name}")
    for module, names in _HOMES.items():
        if name in names:
            import_module(f"{__name__}.analysis.papers")  # Installs the built-in theories.
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
