"""Draw docs/images/lever.png: random actions, the search and the trained policy on the README's task.

python benchmarks/readme_image.py
"""

import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Circle
from resim_agents import ppo_icm_resim as ppo

from resim_envs import make_vec, record_trajectory
from resim_envs.search import run_search

ROOT, ENV_ID, EPISODE_COUNT = Path(__file__).parents[1], "Lever-v0", 30
BEFORE_LEVER, AFTER_LEVER = "#0072b2", "#d55e00"


def draw_path(axes: Any, observations: Any, **style: Any) -> None:
    """Draw an episode, in one color before the lever and in another after it."""
    closed_count = np.count_nonzero(observations[:, 2] == 0)
    axes.plot(*observations[: closed_count + 1, :2].T, color=BEFORE_LEVER, **style)
    axes.plot(*observations[closed_count:, :2].T, color=AFTER_LEVER, **style)


def draw_episodes(axes: Any, name: str, policy: Callable[[Any], Any]) -> None:
    """Draw episodes of `policy`, with their number of successes as the title."""
    episodes = [record_trajectory(gym.make(ENV_ID), policy, seed=seed) for seed in range(EPISODE_COUNT)]
    for episode in episodes:
        draw_path(axes, episode.observations, linewidth=0.7, alpha=0.6)
    axes.set_title(f"{name}\n{sum(episode.success == 1 for episode in episodes)} of {EPISODE_COUNT} episodes succeed")


def draw_search(axes: Any) -> None:
    """Draw a sample of the states that the search saw, and its trajectory."""
    search = run_search(make_vec(ENV_ID, 8), 100_000, max_trajectories=1, seed=1)
    states = search.get_observation_sample()
    axes.scatter(*states[:, :2].T, s=3, c=np.where(states[:, 2], AFTER_LEVER, BEFORE_LEVER), alpha=0.5, linewidths=0)
    draw_path(axes, search.get_best_trajectories()[0].observations, linewidth=2)
    axes.set_title(f"Search over snapshots\na success after {search.first_finding_step:,} steps")


def main() -> None:
    exec(re.findall(r"```python\n(# lever\.py.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)[0], {})
    figure, rng = Figure(figsize=(10, 4), layout="constrained"), np.random.default_rng(1)
    all_axes = figure.subplots(1, 3)
    draw_episodes(all_axes[0], "Random actions", lambda observation: rng.uniform(-1, 1, 2).astype(np.float32))
    draw_search(all_axes[1])
    with tempfile.TemporaryDirectory() as run_dir:
        metrics = ppo.train(ppo.Args(env_id=ENV_ID, target_success=0.9, run_dir=run_dir, quiet=True))
        policy = ppo.load_policy(run_dir)
    name = f"Policy after {metrics['global_step']:,} steps in all"
    draw_episodes(all_axes[2], name, lambda observation: policy(observation[None])[0])
    for axes in all_axes:
        axes.set(xlim=(0, 10), ylim=(0, 10), xticks=[], yticks=[], aspect="equal")
        axes.axvline(6, color="0.3", linestyle="--")
        axes.text(6.15, 0.3, "gate")
        for label, center in ("lever", (1, 1)), ("goal", (9, 9)):
            axes.add_patch(Circle(center, 0.7, facecolor="#f0e442", edgecolor="0.3", zorder=3))
            axes.text(*center, label, ha="center", va="center")
    figure.savefig(ROOT / "docs" / "images" / "lever.png", dpi=110)


if __name__ == "__main__":
    main()
