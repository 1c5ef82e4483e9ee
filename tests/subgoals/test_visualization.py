import gymnasium as gym
import numpy as np
import pytest

from resim_envs.subgoals import Subgoals, SubgoalSettings, gallery
from resim_envs.subgoals.visualization import AXIS_LEFT, AXIS_RIGHT, ROW_HEIGHT, TILE_SIZE, select_entries


def make_gallery(space, frames):
    subgoals = Subgoals(space, gym.spaces.Discrete(2), settings=SubgoalSettings(effort_buffer_size=16))
    for frame in frames:
        subgoals.partitions.add(np.asarray(frame, space.dtype), None)
    return gallery(subgoals)


def test_each_entry_of_a_vector_is_marked_on_its_own_range():
    image = make_gallery(gym.spaces.Box(-1e6, 1e6, (2,)), [[0, 0.002], [1000, 0.001], [250, 0]])
    for index, fractions in enumerate([(0, 1), (1, 0.5), (0.25, 0)]):
        for row, fraction in enumerate(fractions):
            pixels = image[1 + ROW_HEIGHT * (row + 1), TILE_SIZE * index + 1 :][:TILE_SIZE]
            marker_center = np.flatnonzero((pixels == (0, 0x72, 0xB2)).all(1)).mean()
            assert marker_center == pytest.approx(AXIS_LEFT + fraction * (AXIS_RIGHT - AXIS_LEFT), abs=1)


def test_a_long_vector_lists_the_entries_that_differ_most_from_the_start():
    fractions = np.zeros((3, 50))
    fractions[1, [7, 31]], fractions[2] = 1, np.linspace(0, 1, 50)
    assert select_entries(fractions, 1) == [7, 31]
    assert select_entries(fractions, 2) == list(range(42, 50))


@pytest.mark.parametrize(("dtype", "high"), [(np.uint8, 255), (np.float32, 1)])
def test_an_image_looks_the_same_with_its_channels_first_or_last(dtype, high):
    pixels = np.zeros((40, 40, 3))
    pixels[:20, :, 0] = high
    images = [make_gallery(gym.spaces.Box(0, high, x.shape, dtype), [x]) for x in (pixels, pixels.transpose(2, 0, 1))]
    assert (images[0] == images[1]).all()
    assert images[0][[30, 100], 60].tolist() == [[255, 0, 0], [0, 0, 0]]
