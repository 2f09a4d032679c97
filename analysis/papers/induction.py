"""Induction heads (Elhage et al. 2021)."""

from iclprobe.probes.theories.induction import induction_roles
from iclprobe.trained_models.tasks.induction import Induction

from ..theory import Theory

THEORY = Theory(
    "induction",
    citation="Elhage et al. (2021), A Mathematical Framework for Transformer Circuits",
    tasks=(Induction,),
    roles=induction_roles,
)
