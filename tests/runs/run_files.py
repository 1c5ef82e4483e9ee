"""Readers of what a run leaves on disk, for comparing runs."""

import csv

import numpy as np
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader


def read_rows(run_dir):
    """The rows of progress.csv as text, but for their seconds."""
    with (run_dir / "progress.csv").open(newline="") as file:
        return [{name: cell for name, cell in row.items() if name != "seconds"} for row in csv.DictReader(file)]


def read_events(run_dir, value_type="simple_value"):
    """Each tag's (step, value) pairs, by TensorBoard's own reader, which checks the checksums."""
    series = {}
    for path in sorted(run_dir.glob("events.out.tfevents.*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                if value.WhichOneof("value") == value_type:
                    series.setdefault(value.tag, []).append((event.step, getattr(value, value_type)))
    return series


def read_curves(run_dir):
    """The scalars that do not depend on the clock."""
    series = read_events(run_dir)
    assert min(value for _, value in series.pop("charts/SPS")) > 0
    return series


def read_files(run_dir):
    return {path.name: path.read_bytes() for path in run_dir.iterdir() if path.is_file()}


def assert_same_tree(actual, expected, path="state"):
    assert type(actual) is type(expected), path
    if isinstance(actual, dict):
        assert actual.keys() == expected.keys(), path
        for key in actual:
            assert_same_tree(actual[key], expected[key], f"{path}/{key}")
    elif isinstance(actual, list | tuple) or getattr(actual, "dtype", None) == np.dtype(object):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same_tree(*pair, f"{path}/{index}")
    elif isinstance(actual, np.random.Generator):
        assert_same_tree(actual.bit_generator.state, expected.bit_generator.state, path)
    elif type(actual).__name__ == "Snapshot":
        assert_same_tree(actual.__getstate__(), expected.__getstate__(), path)
    else:
        np.testing.assert_array_equal(actual, expected, err_msg=path, strict=True)
