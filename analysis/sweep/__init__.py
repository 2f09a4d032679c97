"""`sweep`: train and probe a grid of recipes, and compare the models in one report."""

from .grid import GridRun, read_grid
from .results import Sweep
from .running import run_sweep

__all__ = ["GridRun", "Sweep", "read_grid", "run_sweep"]
