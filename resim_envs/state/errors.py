"""The errors of snapshots."""


class SnapshotError(ValueError):
    """An environment cannot be saved or restored exactly, or a snapshot does not match it. Nothing was changed."""


class MissingObjectError(SnapshotError):
    """A snapshot refers to an object that a restore cannot create, and that the environment does not have."""
