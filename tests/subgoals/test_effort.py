import gymnasium as gym
import numpy as np
import pytest
import torch

from resim_envs.subgoals import EffortDistance, SubgoalSettings
from resim_envs.subgoals.effort import (
    EffortLearner,
    EffortModel,
    Standardizer,
    compute_effort_loss,
    compute_effort_returns,
)


def test_returns_discount_the_excess_of_each_action_up_to_the_gap():
    returns = compute_effort_returns(np.array([[0, 1, 0], [1, 0, 0]]), np.array([3, 1]), action_count=2)
    first = 0.5 - 0.5 * 0.99 + 0.5 * 0.99**2
    assert returns == pytest.approx(np.array([[first, -first], [-0.5, 0.5]]))


def test_only_the_monte_carlo_error_is_clipped_in_the_gradient():
    efforts = torch.ones(1, 3, requires_grad=True)
    compute_effort_loss(efforts, torch.tensor([[3.0, 1.0, 1.0]]), torch.tensor([[1.0, 9.0, 0.8]])).backward()
    assert (efforts.grad[0] / -2).tolist() == pytest.approx([0.9 * 2, 0.1 * 0.5, 0.1 * -0.2])


@pytest.mark.parametrize(("min_std", "ratio"), [(0.5, 1), (0.1, 5), (0.001, 500)])
def test_a_constant_entry_is_divided_by_the_minimum_std(min_std, ratio):
    standardizer = Standardizer((2,), min_std)
    standardizer(torch.tensor([[0.0, 0.0], [1.0, 0.0]]))
    common, rare = standardizer.eval()(torch.tensor([[1.5, 1.0]]))[0].tolist()
    assert rare / common == pytest.approx(ratio)


@pytest.mark.parametrize("min_std", [None, 0.05])
@pytest.mark.parametrize("shape", [(84, 84), (40, 36, 3), (3, 40, 36), (5,), ()])
def test_the_cached_distance_equals_its_definition(shape, min_std):
    torch.manual_seed(0)
    model = EffortModel(gym.spaces.Box(0, 255, shape, np.uint8), 6, min_std)
    frames = np.random.default_rng(0).integers(256, size=(7, *shape), dtype=np.uint8)
    model.train()(torch.tensor(frames), torch.tensor(frames))
    model.eval()
    anchors = torch.tensor(frames[:3])

    @torch.no_grad()
    def compute_by_definition(s, x):
        s, x = torch.tensor(np.stack([s] * 3)), torch.tensor(np.stack([x] * 3))
        both = torch.cat([model(anchors, s) - model(anchors, x), model(s, anchors) - model(x, anchors)])
        return both.square().sum(1).max().item()

    expected = np.array([[compute_by_definition(s, x) for x in frames[:4]] for s in frames])
    actual = EffortDistance(model, anchors, frames[:4])(frames)
    assert actual == pytest.approx(expected, rel=1e-3, abs=1e-5 * expected.max())


def test_random_actions_teach_which_action_leads_where_and_to_ignore_noise():
    rng, env_indices, space = np.random.default_rng(0), np.arange(50), gym.spaces.Box(-1, 1, (2,))

    def make_frames(positions, noise=None):
        return np.stack([positions / 5, rng.uniform(-1, 1, len(positions)) if noise is None else noise], 1).astype("f")

    torch.manual_seed(0)
    settings = SubgoalSettings(effort_learning_rate=1e-3, effort_target_updates=5, effort_batch_size=64)
    learner, positions = EffortLearner(EffortModel(space, 2), space, 50, settings, seed=0), rng.integers(-5, 6, 50)
    learner.ring.begin_episodes(env_indices, make_frames(positions))
    for actions in rng.integers(2, size=(60, 50)):
        positions = (positions + 2 * actions - 1).clip(-5, 5)
        learner.ring.append_steps(env_indices, make_frames(positions), actions)
    assert sum(learner.update() for _ in range(300)) == 60

    line = make_frames(np.array([-3, 0, 3, -3]), noise=np.array([-1, -1, -1, 1]))
    left, right = learner.model(torch.tensor(line[:1]), torch.tensor(line[2:3]))[0].tolist()
    assert left < -1 < 1 < right
    _, near, far, noise = EffortDistance(learner.model, line[:2], line)(line[:1])[0]
    assert noise < near < far
