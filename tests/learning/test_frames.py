import gymnasium as gym
import numpy as np
import pytest
import torch

from resim_envs.learning.frames import FrameEncoder


def make_encoder(shape, dtype=np.uint8, high=255):
    torch.manual_seed(0)
    return FrameEncoder(gym.spaces.Box(0, high, shape, dtype), 2, (4, 4, 4), 8)


def test_a_stack_of_images_has_the_same_features_in_any_layout_and_dtype():
    stacks = torch.randint(256, (5, 2, 40, 37, 3), dtype=torch.uint8)
    expected = make_encoder((40, 37, 3))(stacks)
    assert expected.std(0).max() > 1e-3
    torch.testing.assert_close(make_encoder((3, 40, 37))(stacks.permute(0, 1, 4, 2, 3)), expected)
    torch.testing.assert_close(make_encoder((40, 37, 3), np.float64, 1)(stacks.double() / 255), expected)


@pytest.mark.parametrize("shape", [(), (5,), (10, 10, 4), (35, 35)])
def test_vectors_and_small_images_are_flattened_and_scaled_if_unsigned(shape):
    stacks = torch.randint(10, (3, 2, *shape), dtype=torch.uint8)
    unsigned, signed = make_encoder(shape, high=9), make_encoder(shape, np.float16, 9)
    assert unsigned.cnn is None
    torch.testing.assert_close(unsigned(stacks), signed(stacks / 9))
