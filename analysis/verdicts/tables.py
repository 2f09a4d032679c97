"""Joining tidy tables."""

from collections.abc import Iterable, Sequence

import pandas as pd


def joined_tables(
    tables: Iterable[pd.DataFrame], columns_if_none: Sequence[str] = ()
) -> pd.DataFrame:
    """Empty tables are left out, as they would change the columns' types."""
    every = list(tables) or [pd.DataFrame(columns=["condition", *columns_if_none])]
    return pd.concat([table for table in every if len(table)] or every[:1], ignore_index=True)
