import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from resim_envs.subgoals import NO_PELLET, Replay
from resim_envs.tasks import memory

SPACE = gym.spaces.Box(0, 10**6, (2,), np.int64)  # a frame contains its episode and its age
ATARI = gym.spaces.Box(0, 255, (84, 84), np.uint8)
GAMMA, PELLETS = 0.9, 4


def fill_replay(replay, rng, steps, done_probability):
    """Add random episodes to the replay buffer, and return them as lists."""
    episodes, running = [], {}
    for env_index in rng.integers(replay.num_envs, size=steps):
        env_indices, pellet = np.array([env_index]), rng.integers(PELLETS)
        if env_index not in running:
            running[env_index] = len(episodes)
            episodes.append({"actions": [], "rewards": [], "pellets": [pellet], "terminated": False})
            replay.start(env_indices, np.array([[running[env_index], 0]]), np.array([pellet]))
            continue
        episode = episodes[running[env_index]]
        pellet = NO_PELLET if pellet in episode["pellets"] or rng.random() < 0.7 else pellet
        action, reward, done = rng.integers(5), rng.choice([0, 0, 1, -0.5]), rng.random() < done_probability
        episode["terminated"] = bool(done and rng.random() < 0.5)
        for key, value in (("actions", action), ("rewards", reward), ("pellets", pellet)):
            episode[key].append(value)
        frame = [running[env_index], len(episode["actions"])]
        replay.add(env_indices, *(np.array([x]) for x in (frame, action, reward, episode["terminated"], pellet)))
        if done:
            del running[env_index]
    return episodes


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.integers(1, 3), st.integers(1, 4), st.sampled_from([0.01, 0.2, 0.9]))
def test_samples_equal_the_episodes_with_pellets_valued_at_sampling_time(seed, num_envs, stack, done_probability):
    rng = np.random.default_rng(seed)
    replay = Replay(SPACE, num_envs, 20 * num_envs, GAMMA, stack, PELLETS)
    episodes = fill_replay(replay, rng, int(rng.integers(12, 200)), done_probability)
    values = rng.random(PELLETS, np.float32)
    input_values, count = values + 1, 12
    batch = replay.sample(count, rng, values, input_values)

    def check_state(row, episode_index, age):
        assert batch.stacks[row].tolist() == [[episode_index, max(0, age - lag)] for lag in reversed(range(stack))]
        collected = np.isin(range(PELLETS), episodes[episode_index]["pellets"][: age + 1])
        assert batch.pellets[row].tolist() == (collected * input_values).tolist()

    for row in range(count):
        episode_index, age = batch.stacks[row, -1]
        episode = episodes[episode_index]
        pellet_rewards = [0 if pellet == NO_PELLET else values[pellet] for pellet in episode["pellets"][1:]]
        rewards = np.add(episode["rewards"], pellet_rewards)[age:]
        check_state(row, episode_index, age)
        check_state(count + row, episode_index, age + 1)
        assert batch.actions[row] == episode["actions"][age]
        assert batch.rewards[row] == pytest.approx(rewards[0], abs=1e-6)
        assert batch.returns[row] == pytest.approx(rewards @ GAMMA ** np.arange(len(rewards)), abs=1e-5)
        assert batch.discounts[row] == pytest.approx(0 if episode["terminated"] and len(rewards) == 1 else GAMMA)
        assert (row in batch.bootstrap_rows) != episode["terminated"]
        for index in np.flatnonzero(batch.bootstrap_rows == row):
            check_state(2 * count + index, episode_index, len(episode["actions"]))
            assert batch.bootstrap_discounts[index] == pytest.approx(GAMMA ** len(rewards))


def test_frames_on_a_device_give_the_same_transitions_in_fixed_shapes_also_after_a_load():
    replays = [Replay(SPACE, 2, 60, GAMMA, 3, PELLETS) for _ in range(3)]
    for replay in replays[1:]:
        replay._device_frames = torch.zeros(60, 2, dtype=torch.int64)  # as on a GPU
    for replay in replays[:2]:
        fill_replay(replay, np.random.default_rng(0), 100, done_probability=0.2)
    replays[2].load_state_dict(replays[0].state_dict())
    values = np.float32([1, 2, 3, 4])
    expected, *batches = (replay.sample(16, np.random.default_rng(1), values, values) for replay in replays)
    rows = np.concatenate([np.arange(32), 32 + expected.bootstrap_rows])
    assert len(rows) < 48
    for batch in batches:
        assert batch.stacks.shape == (48, 3, 2)
        assert batch.stacks[rows].tolist() == expected.stacks.tolist()
        assert batch.pellets[rows].tolist() == expected.pellets.tolist()
        assert batch.bootstrap_discounts.nonzero()[0].tolist() == expected.bootstrap_rows.tolist()


def test_a_million_atari_steps_fit_in_8_gb(monkeypatch):
    monkeypatch.setattr(memory, "get_memory_limit", lambda: 8e9)
    replay = Replay(ATARI, 8, 1_000_000, 0.99, stack=4, pellets=100)
    allocated_bytes = sum(value.nbytes for value in vars(replay).values() if isinstance(value, np.ndarray))
    assert replay.frames.shape == (1_000_000, 84, 84)
    assert replay.nbytes <= allocated_bytes < 7.5e9


def test_a_size_that_cannot_fit_raises_before_allocating():
    with pytest.raises(MemoryError, match=r"10,000,000,000 steps would need about [\d,.]+ GB, but this machine has"):
        Replay(ATARI, 8, 10**10, 0.99)


def test_sampling_needs_a_transition():
    replay = Replay(SPACE, 1, 20, GAMMA)
    replay.start(np.array([0]), np.zeros((1, 2)), np.array([NO_PELLET]))
    with pytest.raises(ValueError, match="no transition"):
        replay.sample(1, np.random.default_rng(0), np.zeros(0), np.zeros(0))


def test_a_new_subgoal_is_credited_to_the_episodes_that_reached_its_frame_once_each():
    replay, env_indices = Replay(gym.spaces.Box(0, 9, (1,), np.uint8), 1, 32, GAMMA, pellets=1), np.array([0])
    for episode in ([5, 1, 0, 2, 0], [0, 3, 4], [6, 0]):  # a start pays nothing
        replay.start(env_indices, np.array([episode[:1]]), np.array([NO_PELLET]))
        for frame in episode[1:]:
            replay.add(env_indices, *(np.array([x]) for x in ([frame], 0, 0, False, NO_PELLET)))
    replay.credit_pellet(0, np.uint8([0]))
    batch = replay.sample(500, np.random.default_rng(0), np.float32([7]), np.float32([1]))
    actual = {(*batch.stacks[[k, 500 + k]].ravel().tolist(), batch.rewards[k]) for k in range(500)}
    assert actual == {(5, 1, 0), (1, 0, 7), (0, 2, 0), (2, 0, 0), (0, 3, 0), (3, 4, 0), (6, 0, 7)}
