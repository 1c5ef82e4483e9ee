import gymnasium as gym
import numpy as np
import pygame
import pytest

from resim_envs import set_goal
from resim_envs.reacher.rendering import GOAL_COLOR, SIZE


@pytest.mark.parametrize("goal", [(0.1, 0.05), (-0.03, -0.12)])
def test_the_goal_shows_where_it_is(goal):
    env = gym.make("SparseReacher-v0", render_mode="rgb_array")
    env.reset(seed=0)
    set_goal(env, goal)
    row, column = np.argwhere((env.render() == GOAL_COLOR).all(axis=2)).mean(axis=0) + 0.5
    np.testing.assert_allclose(np.array([column - SIZE / 2, SIZE / 2 - row]) / SIZE * 0.46, goal, atol=0.001)


def test_later_episodes_are_not_black_and_show_motion():
    env = gym.make("SparseReacher-v0", render_mode="rgb_array_list")
    for episode in range(3):
        env.reset(seed=episode)
        for _ in range(8):
            env.step([0.5, -0.5])
        frames = env.render()
        assert min(frame.mean() for frame in frames) > 100
        assert (frames[0] != frames[-1]).any(axis=2).mean() > 0.01


def test_sub_envs_look_like_single_environments():
    envs, env = (
        gym.make_vec("SparseReacher-v0", 3, render_mode="rgb_array"),
        gym.make("SparseReacher-v0", render_mode="rgb_array"),
    )
    envs.reset(seed=4)
    env.reset(seed=6)
    np.testing.assert_array_equal(envs.render()[2], env.render())


def test_the_window_shows_the_image(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    window_env, array_env = (gym.make("SparseReacher-v0", render_mode=mode) for mode in ("human", "rgb_array"))
    for env in (window_env, array_env):
        env.reset(seed=0)
        env.step([1, 1])
    np.testing.assert_array_equal(
        pygame.surfarray.array3d(pygame.display.get_surface()).swapaxes(0, 1), array_env.render()
    )
    window_env.close()
    assert pygame.display.get_surface() is None
