"""What a probe asks beyond roles, of the tasks that offer what is needed."""

from collections.abc import Callable, Mapping

import pandas as pd
from matplotlib.figure import Figure

from iclprobe.trained_models.network.model import Model

from .algorithms import can_study, study_algorithm

_PREFIX = "algorithm_"


def study_tables(
    model: Model, prompts: int, seed: int, on_stage: Callable[[str], None]
) -> dict[str, pd.DataFrame]:
    """Every fit here is in closed form, so it is part of the default probe."""
    if not can_study(model):
        return {}
    tables = study_algorithm(model, prompts=prompts, seed=seed, on_stage=on_stage)
    return {_PREFIX + name: table for name, table in tables.items()}


def study_sections(
    model: Model, tables: Mapping[str, pd.DataFrame]
) -> tuple[dict[str, Figure], dict[str, object]]:
    """The figures, and what `studies.html` gets as `studies`."""
    own = {n.removeprefix(_PREFIX): table for n, table in tables.items() if n.startswith(_PREFIX)}
    if not own:
        return {}, {}
    from .section import section

    return section(model, own)
