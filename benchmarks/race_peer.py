"""SAC with HER on exp2, tuned and with our goal features, until it passes the race's test.

    python benchmarks/race_peer.py stable_baselines3|sbx SEED

Prints its transitions, and the seconds that it spent on testing.
"""

import importlib
import sys
import time

import gymnasium as gym
import numpy as np
import torch
from race import TASK, passes_test
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env

from resim_envs import make_vec
from resim_envs.learning import ObservationNormalizer

NUM_ENVS, TEST_INTERVAL, MAX_STEPS = 4, 1000, 100_000


def make_normalizer() -> ObservationNormalizer:
    """Return the PPO agent's inputs, scaled by the statistics of 18 random episodes."""
    envs = make_vec(TASK, 18, goal_dict=True)
    normalizer = ObservationNormalizer(envs.single_observation_space, goal_features=True)
    envs.reset(seed=0)
    actions = np.random.default_rng(0).normal(0, 0.3, (50, 18, 2))
    normalizer.update(np.concatenate([normalizer.flatten(envs.step(each)[0]) for each in actions]))
    return normalizer


def main(library: str, seed: int) -> None:
    torch.set_num_threads(1)
    sac, normalizer = importlib.import_module(library).SAC, make_normalizer()

    class FeatureBuffer(HerReplayBuffer):
        """Relabels dict observations, and returns their features."""

        def sample(self, *arguments, **options):
            batch = super().sample(*arguments, **options)
            names = ("observations", "next_observations")
            return batch._replace(**{name: torch.from_numpy(normalizer(getattr(batch, name))) for name in names})

    class FeaturePolicy(sac.policy_aliases["MlpPolicy"]):
        """Acts on the features of dict observations."""

        def __init__(self, _, *arguments, **options):
            super().__init__(gym.spaces.Box(-np.inf, np.inf, (normalizer.vector_size,)), *arguments, **options)

        def predict(self, observations, *arguments, **options):
            return super().predict(normalizer(observations), *arguments, **options)

    model = sac(
        FeaturePolicy,
        make_vec_env(lambda: gym.make(TASK, goal_dict=True), NUM_ENVS),
        learning_rate=3e-3,
        gamma=0.95,
        buffer_size=MAX_STEPS,
        learning_starts=1000,
        replay_buffer_class=FeatureBuffer,
        replay_buffer_kwargs={"copy_info_dict": True},
        policy_kwargs={"net_arch": [128, 128]},
        seed=seed,
        device="cpu",
    )
    test_seconds, has_passed = 0.0, False
    while not has_passed and model.num_timesteps < MAX_STEPS:
        model.learn(TEST_INTERVAL, reset_num_timesteps=False)
        start = time.perf_counter()
        has_passed = passes_test(lambda observations: model.predict(observations, deterministic=True)[0])
        test_seconds += time.perf_counter() - start
    print(model.num_timesteps if has_passed else "inf", test_seconds)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
