"""What a report consists of, before it is rendered in any format."""

import dataclasses
from collections.abc import Sequence

import pandas as pd

INTERVAL_COLUMNS = ["value", "low", "high"]


@dataclasses.dataclass(frozen=True)
class IntervalPlot:
    """A row for each estimate. `data` has `panel`, `series`, `INTERVAL_COLUMNS` and `annotation`.

    `reference` is the value of a dotted line, and `limits` a range that the axis must show. Each series
    has its own color if `is_colored`.
    """

    name: str
    data: pd.DataFrame
    value_label: str
    reference: float | None = None
    limits: Sequence[float] = ()
    is_count: bool = False
    is_colored: bool = True


@dataclasses.dataclass(frozen=True)
class CurvePlot:
    """A line with a band for each series. `data` has `series`, `position` and `INTERVAL_COLUMNS`."""

    name: str
    data: pd.DataFrame
    value_label: str
    position_label: str
    title: str = ""
    reference: float | None = None


Plot = IntervalPlot | CurvePlot


@dataclasses.dataclass(frozen=True)
class Section:
    """A heading with notes, plots and a table. The tables of one `name` share the file `NAME.csv`.

    `model` is the formula of a model's table.
    """

    title: str
    notes: Sequence[str] = ()
    name: str = ""
    table: pd.DataFrame | None = None
    plots: Sequence[Plot] = ()
    model: str = ""


def select_interval(table: pd.DataFrame, name: str) -> pd.DataFrame:
    """Return the columns `NAME`, `NAME_low` and `NAME_high` of `table` as `INTERVAL_COLUMNS`."""
    return table[[name, f"{name}_low", f"{name}_high"]].set_axis(INTERVAL_COLUMNS, axis=1).astype(float)
