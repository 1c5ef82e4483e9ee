"""Access to the sub-environments for a curriculum without strategies, which accepts any vector environment."""

from __future__ import annotations

from typing import Any, NoReturn, cast

from gymnasium.vector import VectorEnv

from resim_envs.state import SnapshotError, members_of
from resim_envs.state.sub_env_protocols import SubEnvAccess


class _UnreachableSubEnvs:
    """Stands in for sub-environments that `members_of` cannot reach. Their episodes are tracked without goals."""

    has_goals = False
    replayed_steps = 0

    def goal_distance(self, *arguments: Any) -> NoReturn:
        raise SnapshotError("the sub-environments of this vector environment cannot be reached")

    to_snapshot = to_records = goal_distance


def get_read_access(envs: VectorEnv) -> SubEnvAccess:
    """Return access to the goals of the sub-environments. It neither takes a snapshot nor raises `SnapshotError`."""
    try:
        return members_of(envs)
    except SnapshotError:
        return cast(SubEnvAccess, _UnreachableSubEnvs())
