import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from resim_envs.learning import Cnn, Memory, Soap, make_action_head, skip_compiler_import


def minimize(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def test_a_cnn_reads_channels_first_and_last_alike():
    images = torch.randint(0, 256, (5, 3, 20, 24), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    first, last = (Cnn(spaces.Box(0, 255, shape, np.uint8)) for shape in ((3, 20, 24), (20, 24, 3)))
    last.load_state_dict(first.state_dict())
    expected = first.layers(images / 255).flatten(1)
    torch.testing.assert_close(first(images.flatten(1)), expected)
    torch.testing.assert_close(last(images.permute(0, 2, 3, 1)), expected)
    assert Cnn(spaces.Box(0, 255, (400, 600, 3), np.uint8)).output_size < 10_000


def test_memory_over_sequences_equals_single_steps_and_restarts_from_stored_states():
    torch.manual_seed(0)
    memory, features, stored = Memory(3, 4), torch.randn(5, 2, 3), torch.randn(5, 2, 4)
    follows = torch.tensor([[1, 0], [1, 1], [0, 1], [1, 1], [1, 0]], dtype=torch.bool)
    state, expected = stored[0], []
    for step in range(5):
        outputs, state = memory(features[step], torch.where(follows[step, :, None], state, stored[step]))
        expected.append(outputs)
    torch.testing.assert_close(memory(features.flatten(0, 1), stored.flatten(0, 1), follows)[0], torch.cat(expected))


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [0, 5]]),
        spaces.MultiBinary(3),
        spaces.Box(0, 5, (2,), np.int64),
        spaces.Box(0, 255, (2, 2), np.uint8),
        spaces.Box(-0.1, 0.7, (), np.float16),
        spaces.Box(np.float32([-np.inf, 0, 2]), np.float32([np.inf, np.inf, 2])),
    ],
    ids=str,
)
def test_heads_sample_valid_actions_from_the_distribution_that_the_loss_assumes(space):
    head, rng = make_action_head(space, 1.0, "learned", 0.0), np.random.default_rng(0)
    outputs = np.tile(0.5 * rng.normal(size=head.output_size).astype(np.float32), (4000, 1))
    actions = head.select_actions(outputs, head.sample_noise(rng, len(outputs)))
    log_probs, entropy = head(torch.from_numpy(outputs), torch.from_numpy(actions))
    assert -log_probs.mean().item() == pytest.approx(entropy.mean().item(), abs=0.06)
    env_actions = head.convert_to_env(actions)
    assert all(np.asarray(action) in space for action in env_actions[:200])
    np.testing.assert_allclose(head.convert_to_env(head.convert_from_env(env_actions)), env_actions, atol=1e-3)
    if getattr(space, "high", np.zeros(1)).max() == 5:
        assert set(env_actions.ravel()) == set(range(6))


def test_the_gaussian_head_is_torchs_normal_distribution():
    torch.manual_seed(0)
    head, outputs, actions = (
        make_action_head(spaces.Box(-1, 1, (2,)), 0.3, "state", -1.0),
        *torch.randn(9, 6).split(4, 1),
    )
    reference = torch.distributions.Normal(0.3 * outputs[:, :2], (outputs[:, 2:] - 1).exp())
    torch.testing.assert_close(head(outputs, actions), (reference.log_prob(actions).sum(1), reference.entropy().sum(1)))


def test_soap_without_bases_is_adam():
    torch.manual_seed(0)
    network, inputs = nn.Sequential(nn.Conv1d(3, 4, 2), nn.Tanh(), nn.Linear(4, 1)), torch.randn(20, 3, 5)
    reference = copy.deepcopy(network)
    optimizers = {
        network: Soap(network.parameters(), 0.01, (0.9, 0.99), max_basis_sizes=(0, 0)),
        reference: torch.optim.Adam(reference.parameters(), 0.01, (0.9, 0.99)),
    }
    for _ in range(45):
        for module, optimizer in optimizers.items():
            minimize(optimizer, (module(inputs) - 1).square().mean())
    torch.testing.assert_close(network.state_dict(), reference.state_dict(), atol=1e-5, rtol=0)


def test_soap_treats_a_stack_of_matrices_like_separate_ones():
    torch.manual_seed(0)
    inputs, targets = torch.randn(2, 30, 5, dtype=torch.float64), torch.randn(2, 30, 5, dtype=torch.float64)
    stack = torch.randn(2, 5, 5, dtype=torch.float64).requires_grad_()
    matrices = [matrix.detach().clone().requires_grad_() for matrix in stack]
    options = {"refresh_interval": 4, "max_basis_sizes": (9, 9), "has_stacks": True}
    optimizers = [Soap(each, 0.01, **options) for each in ([stack], matrices)]
    for _ in range(10):
        for optimizer, weights in zip(optimizers, (stack, torch.stack(matrices)), strict=True):
            minimize(optimizer, (inputs @ weights.mT - targets).square().sum())
    torch.testing.assert_close(stack, torch.stack(matrices), atol=1e-4, rtol=0)


def test_soap_solves_an_ill_conditioned_regression_far_sooner_than_adam():
    losses = []
    for cls in (skip_compiler_import(torch.optim.Adam), Soap):
        torch.manual_seed(0)
        mixing = torch.logspace(-2, 0, 12)[:, None] * torch.linalg.qr(torch.randn(12, 12)).Q
        layer, truth, inputs = nn.Linear(12, 6, bias=False), torch.randn(12, 6), torch.randn(200, 12) @ mixing
        optimizer = cls(layer.parameters(), 0.03, (0.9, 0.99))
        for _ in range(250):
            minimize(optimizer, loss := (layer(inputs) - inputs @ truth).square().mean())
        losses.append(loss.item())
    assert losses[1] < losses[0] / 5
