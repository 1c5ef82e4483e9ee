"""Whether a task's restores are cheap enough for restarts to be an agent's default."""

from __future__ import annotations

import sys
from contextlib import closing
from typing import Any

import numpy as np

from resim_envs.learning.curriculum_args import CurriculumArgs
from resim_envs.runs.global_rngs import isolate_global_rngs
from resim_envs.state import SnapshotError, members_of
from resim_envs.tasks import Task


def choose_restarts(args: CurriculumArgs, task: Task) -> dict[str, Any]:
    """Return the default `algo="none"`, and print why, if `task` has no snapshots or restores by action replay.

    Otherwise, and with an explicit `algo` or with `demos`, return no default.
    """
    if "algo" in args._explicit_names or args.demos:
        return {}
    with closing(task.make_vector_env(1)) as envs, isolate_global_rngs(args.seed):
        try:
            access, indices = members_of(envs, for_resimulation=True), np.zeros(1, np.intp)
            if not access.uses_action_replay():
                envs.reset(seed=args.seed)
                goals = access.desired_goals(indices) if access.has_goals else None
                access.restore(indices, access.save(indices), None, goals)
                return {}
            reason = "each restore would replay its episode's steps"
        except SnapshotError as error:
            reason = str(error)
    print(f"This run uses --algo none instead of restarts: {reason}", file=sys.stderr)
    return {"algo": "none"}
