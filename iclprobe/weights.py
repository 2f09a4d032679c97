"""Write a theory's construction as the weights of an ordinary model."""

from .analysis import papers as _papers  # noqa: F401 - Installs the built-in theories.
from .circuits.constructions.blueprint import Blueprint
from .circuits.constructions.signals import Signal, stack
from .trained_models.network.encodings import Buckets, Fourier, RandomVectors, separation

__all__ = ["Blueprint", "Buckets", "Fourier", "RandomVectors", "Signal", "separation", "stack"]
