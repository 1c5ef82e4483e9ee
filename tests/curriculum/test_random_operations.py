"""Invariants of a curriculum under random starts, steps, resets, updates and resumes."""

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

from resim_envs import ResimulationVectorEnv, make_vec, restore_state, save_state
from resim_envs.curriculum import Starts, Strategy

NUM_ENVS, TIME_LIMIT, GOAL_COLUMNS = 6, 50, slice(4, 6)
ASSIGNED_GOAL = np.float32([0.5, 0.5])  # outside the disk from which the task samples


class RandomStarts(Strategy):
    """Uses a random subset of the fields of `Starts` at each call. Every start has `ASSIGNED_GOAL`."""

    needs_steps = True

    def __init__(self, name):
        self.name = name

    def choose(self, history, count, rng):
        rows, columns = history.is_transition.nonzero()
        uses_snapshots, uses_max_steps, resets_elapsed_steps, uses_task_resets = rng.random(4) < [0.7, 0.7, 0.3, 0.3]
        if not len(rows):
            return None
        selected = rng.integers(len(rows), size=rng.integers(1, count + 2))
        return Starts(
            history.snapshots(rows[selected], columns[selected]) if uses_snapshots else None,
            np.tile(ASSIGNED_GOAL, (len(selected), 1)),
            rng.integers(1, 8, len(selected)) if uses_max_steps else None,
            reset_elapsed_steps=resets_elapsed_steps,
            task_reset_probability=rng.random(len(selected)) * uses_task_resets,
        )


def apply_operation(envs, done, rng):
    """Apply one random operation, and return its observations, info, and the updated mask of done episodes."""
    choice, mask, actions = rng.random(), rng.random(NUM_ENVS) < 0.3, rng.uniform(-1, 1, (NUM_ENVS, 2))
    mode = envs.metadata["autoreset_mode"]
    if choice < 0.1:
        envs.update()
    if choice > 0.97:
        mask[envs.primary], mask[rng.integers(2, NUM_ENVS)] = False, True
    elif mode is AutoresetMode.DISABLED and done.any():
        mask = done
    else:
        observations, _, terminated, truncated, info = envs.step(actions)
        return observations, info, terminated | truncated
    return *envs.reset(options={"reset_mask": mask}), done & ~mask


@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize(("repeats", "self_refresh"), [(None, False), (2, True)])
def test_native_sync_and_resumed_curricula_agree_and_label_their_episodes(mode, repeats, self_refresh):
    def make_envs(vectorization_mode=None):
        inner = make_vec(
            "SparseReacher-exp0",
            NUM_ENVS,
            autoreset_mode=mode,
            vectorization_mode=vectorization_mode,
            physics="compiled",
        )
        algo = {RandomStarts("first"): 1 / 3, RandomStarts("second"): 1 / 3}
        return ResimulationVectorEnv(inner, algo, repeats=repeats, self_refresh=self_refresh)

    curricula = [make_envs(), make_envs("sync"), make_envs()]
    for envs in curricula:
        envs.reset(seed=0)
    done, episode_types = np.zeros(NUM_ENVS, bool), set()
    for index in range(400):
        if index % 37 == 36:
            snapshot, curricula[2] = save_state(curricula[2]), make_envs()
            restore_state(curricula[2], snapshot)
        results = [apply_operation(envs, done, np.random.default_rng(index)) for envs in curricula]
        observations, info, done = results[0]
        for other_observations, other_info, other_done in results[1:]:
            np.testing.assert_allclose(other_observations, observations, atol=1e-4)
            np.testing.assert_equal((other_done, other_info["from_task_reset"]), (done, info["from_task_reset"]))
        is_described = ~done if mode is AutoresetMode.SAME_STEP and "is_transition" in info else slice(None)
        has_task_goal = (observations[:, GOAL_COLUMNS] != ASSIGNED_GOAL).all(axis=1)
        np.testing.assert_array_equal(has_task_goal[is_described], info["from_task_reset"][is_described])
        if "resim_episode" in info:
            lengths, from_task_reset = (info["resim_episode"][key][done] for key in ("length", "from_task_reset"))
            assert (lengths[from_task_reset] == TIME_LIMIT).all()
            episode_types.update(from_task_reset.tolist())
    assert episode_types == {False, True}
