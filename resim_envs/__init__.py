"""Exact snapshots, resimulation curricula, a search over snapshots and the sparse reacher for Gymnasium."""

import importlib
from typing import TYPE_CHECKING, Any

from resim_envs import reacher
from resim_envs.state import Snapshot, SnapshotError, check_snapshots, make_vec, restore_state, save_state, set_goal

if TYPE_CHECKING:
    from resim_envs.curriculum import ResimulationVectorEnv
    from resim_envs.learning.goal_feature_wrapper import GoalFeatureObservation
    from resim_envs.search.recording import record_trajectory
    from resim_envs.state.rollout import rollout_actions
    from resim_envs.state.trajectory import Trajectory

__all__ = [
    "GoalFeatureObservation",
    "ResimulationVectorEnv",
    "Snapshot",
    "SnapshotError",
    "Trajectory",
    "check_snapshots",
    "make_vec",
    "record_trajectory",
    "restore_state",
    "rollout_actions",
    "save_state",
    "set_goal",
]

_LAZY_MODULES = {
    "GoalFeatureObservation": "resim_envs.learning.goal_feature_wrapper",
    "ResimulationVectorEnv": "resim_envs.curriculum",
    "Trajectory": "resim_envs.state.trajectory",
    "record_trajectory": "resim_envs.search.recording",
    "rollout_actions": "resim_envs.state.rollout",
}

reacher.register_envs()


def __getattr__(name: str) -> Any:
    """Import these names on first use, so that `import resim_envs` does not import numba."""
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY_MODULES[name]), name)
