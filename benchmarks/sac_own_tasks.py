"""Two goal tasks that no default of the SAC agent was tuned on, with other scales and rewards than Fetch's.

    python benchmarks/sac_own_tasks.py [SEEDS]

Appends a row for each run to results/sac-own-tasks.csv, and skips the runs that have one.
"""

import sys
import tempfile
from typing import Any

import gymnasium as gym
import numpy as np
from resim_agents import sac_her_resim as sac
from result_files import RESULTS, Results


class GoalTask(gym.Env[Any, Any]):
    """Gymnasium-Robotics' convention and no more. The first `goal_size` values of `state` are the achieved goal."""

    tolerance: float
    rewards: tuple[float, float]
    """For missing the goal, and for meeting it."""

    def __init__(self, state_size: int, goal_size: int) -> None:
        self.state, self.goal = np.zeros(state_size), np.zeros(goal_size)
        self.action_space = gym.spaces.Box(-1, 1, (goal_size,))
        boxes = {
            key: gym.spaces.Box(-np.inf, np.inf, each.shape, np.float64) for key, each in self.get_observation().items()
        }
        self.observation_space = gym.spaces.Dict(boxes)

    def get_observation(self) -> dict[str, Any]:
        state = self.state.copy()
        return {"observation": state, "achieved_goal": state[: len(self.goal)], "desired_goal": self.goal.copy()}

    def compute_reward(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        return np.where(np.linalg.norm(achieved_goal - desired_goal, axis=-1) < self.tolerance, *self.rewards[::-1])

    def finish_step(self, terminates: bool) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        reward = float(self.compute_reward(self.state[: len(self.goal)], self.goal, {}))
        is_success = reward == self.rewards[1]
        return self.get_observation(), reward, terminates and is_success, False, {"is_success": is_success}


class Rendezvous(GoalTask):
    """A craft with inertia must pass within 150 m of a point up to 2 km away on each axis. That pays 100, and ends."""

    tolerance, rewards = 150.0, (0.0, 100.0)

    def __init__(self) -> None:
        super().__init__(6, 3)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.state = np.concatenate([np.zeros(3), self.np_random.uniform(-20, 20, 3)])
        self.goal = self.np_random.uniform(-2000, 2000, 3)
        return self.get_observation(), {}

    def step(self, action: Any) -> Any:
        self.state[3:] = 0.97 * self.state[3:] + 3 * action
        self.state[:3] += self.state[3:]
        return self.finish_step(terminates=True)


class MicroPush(GoalTask):
    """A round tip must push a bead to within 0.15 mm of its goal, and leave it there. The unit is the meter."""

    tolerance, rewards = 1.5e-4, (-0.1, 5.0)
    CONTACT_DISTANCE = 3e-4

    def __init__(self) -> None:
        super().__init__(4, 2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        bead, self.goal = self.np_random.uniform(-6e-4, 6e-4, (2, 2))
        angle = self.np_random.uniform(0, 2 * np.pi)
        self.state = np.concatenate([bead, 6e-4 * np.array([np.cos(angle), np.sin(angle)])])
        return self.get_observation(), {}

    def step(self, action: Any) -> Any:
        bead, tip = self.state[:2], (self.state[:2] + self.state[2:] + 1.5e-4 * action).clip(-1.5e-3, 1.5e-3)
        distance = np.linalg.norm(bead - tip)
        bead = tip + (bead - tip) * max(1.0, self.CONTACT_DISTANCE / distance)
        self.state = np.concatenate([bead, tip - bead])
        return self.finish_step(terminates=False)


TASKS = {"Rendezvous": (Rendezvous, 150), "MicroPush": (MicroPush, 50)}


def measure_steps(task: str, seed: int) -> dict[str, Any]:
    """Train with default settings until evaluation confirms 90% success, for at most 60,000 steps."""
    cls, time_limit = TASKS[task]
    with tempfile.TemporaryDirectory() as run_dir:
        flags = {"env_kwargs": {"max_episode_steps": time_limit}, "target_success": 0.9, "total_timesteps": 60_000}
        metrics = sac.train(sac.Args(env_id=cls, seed=seed, run_dir=run_dir, quiet=True, plots="never", **flags))
    return {"solved": metrics["solved"], "steps": metrics["global_step"], "success": round(metrics["eval_success"], 3)}


if __name__ == "__main__":
    results = Results(RESULTS / "sac-own-tasks.csv")
    for seed in range(1, 1 + (int(sys.argv[1]) if sys.argv[1:] else 5)):
        for task in TASKS:
            results.fill({"task": task, "seed": seed}, measure_steps)
