"""Exact snapshots and goal override for Gymnasium environments, single and vector."""

from resim_envs.state.adapter import Adapter
from resim_envs.state.check import check_snapshots
from resim_envs.state.errors import SnapshotError
from resim_envs.state.functions import restore_state, save_state, set_goal
from resim_envs.state.make import make_vec
from resim_envs.state.registry import register_adapter
from resim_envs.state.restorable import Restorable
from resim_envs.state.snapshot import Snapshot
from resim_envs.state.vector_access import members_of

__all__ = [
    "Adapter",
    "Restorable",
    "Snapshot",
    "SnapshotError",
    "check_snapshots",
    "make_vec",
    "members_of",
    "register_adapter",
    "restore_state",
    "save_state",
    "set_goal",
]
