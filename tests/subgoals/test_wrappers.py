import copy

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

import resim_envs
from resim_envs.state.tree_nodes import is_same_tree
from resim_envs.subgoals import (
    NO_PELLET,
    PelletVectorEnv,
    PelletWrapper,
    SubgoalRestarts,
    Subgoals,
    SubgoalSettings,
    gallery,
)

QUICK_SETTINGS = {
    "effort_steps": 60,
    "effort_train_frequency": 10,
    "effort_target_updates": 2,
    "check_frequency": 1,
    "ending_margin": 2,
    "schedule_period": 20,
    "review_period": 20,
}


def make_cart_pole(**options):
    return gym.wrappers.TransformReward(gym.make("CartPole-v1", **options), lambda reward: 3 * reward)


def make_subgoals(num_envs, **options):
    env = make_cart_pole()
    return Subgoals(env.observation_space, env.action_space, num_envs, SubgoalSettings(**QUICK_SETTINGS | options))


def make_pellet_envs(num_envs=3, mode=AutoresetMode.NEXT_STEP, **options):
    envs = resim_envs.make_vec(make_cart_pole, num_envs, autoreset_mode=mode)
    return PelletVectorEnv(envs, make_subgoals(num_envs, **options), snapshots=True)


@pytest.mark.parametrize("clip", [True, False])
def test_the_reward_is_the_clipped_reward_plus_the_pellet_that_the_observation_then_shows(clip):
    env = PelletWrapper(make_cart_pole(), make_subgoals(1, clip_rewards=clip))
    observation, _ = env.reset(seed=0)
    pellets = 0
    for action in np.random.default_rng(0).integers(2, size=250):
        before, values = observation["pellets"], env.subgoals.pellets.values
        observation, reward, terminated, _, info = env.step(action)
        new = np.flatnonzero((observation["pellets"] > 0) & (before == 0))
        assert new.tolist() == ([] if info["pellet"] == NO_PELLET else [info["pellet"]])
        assert (reward, info["task_reward"]) == (pytest.approx((1 if clip else 3) + values[new].sum()), 3)
        assert observation in env.observation_space
        pellets += len(new)
        if terminated:
            observation, info = env.reset()
            assert np.flatnonzero(observation["pellets"]).tolist() == [info["pellet"]]
    assert pellets > 10


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_every_autoreset_mode_gives_the_transitions_of_the_single_wrapper(mode):
    env, envs = PelletWrapper(make_cart_pole(), make_subgoals(1), snapshots=True), make_pellet_envs(1, mode)
    env.reset(seed=0)
    envs.reset(seed=0)
    for action in np.random.default_rng(0).integers(2, size=200):
        observation, reward, done, _, _ = env.step(action)
        batch, rewards, _, _, info = envs.step(np.array([action]))
        final = done and mode is AutoresetMode.SAME_STEP
        assert is_same_tree(observation, info["final_obs"][0] if final else {key: batch[key][0] for key in batch})
        assert rewards[0] == pytest.approx(reward)
        if done and mode is AutoresetMode.NEXT_STEP:
            batch, rewards, *_ = envs.step(np.array([0]))
            assert rewards[0] == 0
        elif done and mode is AutoresetMode.DISABLED:
            batch, _ = envs.reset(options={"reset_mask": np.array([True])})
        if done:
            assert is_same_tree(env.reset()[0], {key: batch[key][0] for key in batch})
    assert len(envs.subgoals) == len(env.subgoals) > 3


def test_a_subgoals_snapshot_is_the_state_of_its_frame_and_the_gallery_renders_it():
    envs = make_pellet_envs()
    envs.reset(seed=0)
    for actions in np.random.default_rng(0).integers(2, size=(80, 3)):
        envs.step(actions)
    partitions, render_env = envs.subgoals.partitions, make_cart_pole(render_mode="rgb_array")
    assert len(partitions) > 3
    for frame, snapshot in zip(partitions.frames, partitions.snapshots, strict=True):
        assert is_same_tree(resim_envs.restore_state(render_env, snapshot)[0], frame)
    rendered, listed = gallery(envs.subgoals, render_env), gallery(envs.subgoals)
    assert rendered.shape == listed.shape == (156, 128 * len(partitions), 3)
    assert (rendered[:128] != listed[:128]).any()
    envs.subgoals.pellets.visits[1] += 1000
    assert set(np.nonzero(gallery(envs.subgoals) != listed)[1] // 128) == {1}


@pytest.mark.parametrize("steps", [10, 45])
def test_a_state_dict_continues_exactly_while_the_model_learns_and_during_a_trial(steps):
    options = {"admission": "combined", "candidates": 2, "tail_threshold": 0.5, "effort_standardise": True}
    first, second = make_pellet_envs(**options), make_pellet_envs(**options)
    first.reset(seed=0)
    actions = np.random.default_rng(0).integers(2, size=(150, 3))
    for row in actions[:steps]:
        first.step(row)
    resim_envs.restore_state(second.env, resim_envs.save_state(first.env))
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    for row in actions[steps:]:
        assert is_same_tree(first.step(row)[:2], second.step(row)[:2])
    assert first.subgoals.partitions.decisions == second.subgoals.partitions.decisions != []


def test_restarts_begin_at_subgoals_and_are_truncated_while_primary_episodes_are_not():
    subgoals = make_subgoals(4)
    inner = resim_envs.ResimulationVectorEnv(
        resim_envs.make_vec(make_cart_pole, 4), {SubgoalRestarts(subgoals, 5): 0.5}
    )
    envs = PelletVectorEnv(inner, subgoals, snapshots=True)
    envs.reset(seed=0)
    starts, lengths = set(), [[], []]
    for step, actions in enumerate(np.random.default_rng(0).integers(2, size=(120, 4))):
        observations, *_, info = envs.step(actions)
        for env_index in np.flatnonzero(~info["is_transition"]):
            matches = [
                n
                for n, f in enumerate(subgoals.partitions.frames)
                if is_same_tree(f, observations["observation"][env_index])
            ]
            assert matches == ([] if inner.primary[env_index] else [info["pellet"][env_index]])
            starts.update(matches)
        for env_index in np.flatnonzero(info.get("_resim_episode", [])) if step > 50 else ():
            lengths[int(inner.primary[env_index])].append(info["resim_episode"]["length"][env_index])
    assert len(starts) > 3
    assert max(lengths[0]) == 5 < min(lengths[1])


def test_a_restart_gets_the_tasks_full_time_limit_and_the_snapshot_keeps_its_elapsed_steps():
    envs = resim_envs.make_vec(lambda: gym.make("MountainCar-v0", max_episode_steps=12), 2)
    subgoals = Subgoals(envs.single_observation_space, envs.single_action_space, 2, SubgoalSettings(**QUICK_SETTINGS))
    envs = PelletVectorEnv(resim_envs.ResimulationVectorEnv(envs, {SubgoalRestarts(subgoals): 0.5}), subgoals, True)
    envs.reset(seed=0)
    infos = [envs.step(actions)[-1] for actions in np.random.default_rng(0).integers(3, size=(130, 2))]
    assert {n for info in infos if "resim_episode" in info for n in info["resim_episode"]["length"]} == {12}
    assert sum(info["pellet"][1] > 0 for info in infos if not info["is_transition"][1]) > 2
    car = gym.make("MountainCar-v0", max_episode_steps=12)
    resim_envs.restore_state(car, subgoals.partitions.snapshots[1])
    assert any(car.step(0)[3] for _ in range(11))


def test_the_effort_model_has_begun_to_learn_when_the_search_for_subgoals_begins():
    envs = make_pellet_envs(effort_steps=10**6, subgoals_start=30)
    envs.reset(seed=0)
    while envs.subgoals.wants_random_actions:
        envs.step(np.zeros(3, int))
    assert envs.subgoals.learner.update_count == 3


def test_restarts_favor_rarely_visited_subgoals():
    envs = make_pellet_envs(1)
    frames = envs.reset(seed=0)[0]["observation"]
    envs.step(np.array([0]))
    rare = resim_envs.save_state(envs.env)[0]
    envs.subgoals.partitions.add(frames[0] + 1, rare)
    envs.subgoals.pellets.visits[:2] = 2, 0
    starts = SubgoalRestarts(envs.subgoals).choose(None, 1000, np.random.default_rng(0))
    assert np.mean([snapshot == rare for snapshot in starts.snapshots]) == pytest.approx(0.9, abs=0.03)


def test_rewards_are_not_clipped_by_default():
    env = PelletWrapper(make_cart_pole())
    env.reset(seed=0)
    assert env.step(0)[1] == 3


def test_misuse_raises_an_error_that_names_the_fix():
    with pytest.raises(TypeError, match="Discrete actions"):
        PelletWrapper(gym.make("Pendulum-v1"))
    with pytest.raises(TypeError, match="FlattenObservation"):
        PelletWrapper(gym.make("FrozenLake-v1"))
    with pytest.raises(ValueError, match="this environment's spaces"):
        PelletWrapper(make_cart_pole(), make_subgoals(2))
    env = PelletWrapper(make_cart_pole(), make_subgoals(1))
    env.reset()
    with pytest.raises(ValueError, match="snapshots=True"):
        SubgoalRestarts(env.subgoals).choose(None, 1, np.random.default_rng(0))
