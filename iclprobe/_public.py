"""The names of the `iclprobe` package: all that is imported here, but for modules."""

# ruff: noqa: F401

from .analysis import papers  # Installs the built-in theories.
from .analysis.api import Comparison, Findings, compare, probe
from .analysis.loading import load, train
from .analysis.theory import Theory, roles_for
from .circuits.discovery import Discovery, discover_circuit
from .circuits.edges import ablate_edges, attribute, patch_edges
from .circuits.interchange import interchange
from .circuits.patching import ablate, patch
from .circuits.subspace import subspace_interchange
from .probes.linear import linear_probes
from .probes.programs import Program
from .probes.roles import CausalTest, Role
from .probes.segment.prompts import Segmentation, segment
from .trained_models.base.errors import InputError
from .trained_models.loading.checkpoint import save
from .trained_models.loading.wrapping import wrap
from .trained_models.network.model import Model
from .trained_models.network.sites import Edge, Site
from .trained_models.tasks import Batch, Task
from .trained_models.tasks.prompts.reading import read_prompts
