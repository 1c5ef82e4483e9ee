"""Snapshots that version 0.1.0 wrote still restore, and continue as they did there."""

import json

import mujoco
import numpy as np
import pytest
from state.format_1_envs import FACTORIES, WARM_UP_STEPS
from state.replay_assertions import assert_same, run_actions, sample_actions

from resim_envs import Snapshot, restore_state, save_state

pytestmark = pytest.mark.filterwarnings("ignore")


def sum_values(value):
    if isinstance(value, dict | tuple):
        return sum(map(sum_values, value.values() if isinstance(value, dict) else value))
    return 0.0 if isinstance(value, str) else float(np.sum(value))


def compute_checksums(env):
    """Return the sum of each observation and reward of the next steps."""
    results = run_actions(env, sample_actions(env, WARM_UP_STEPS + 15)[WARM_UP_STEPS:])
    return [sum_values(result[:2] if len(result) == 5 else result[:1]) for result in results]


@pytest.mark.parametrize("name", FACTORIES)
def test_a_snapshot_of_format_1_continues_as_it_did(name, pytestconfig):
    directory = pytestconfig.rootpath / "tests/fixtures/format-1"
    required_mujoco = {"FetchReach": "3.11", "hopper": "4.2", "point-maze": "4.2"}.get(name, "")
    if not mujoco.__version__.startswith(required_mujoco):
        pytest.skip(f"MuJoCo {required_mujoco} wrote this file")
    env, expected = FACTORIES[name](), json.loads((directory / "expected.json").read_text())[name]
    observation = restore_state(env, Snapshot.load(directory / f"{name}.resim"))[0]
    converted = save_state(env)
    np.testing.assert_allclose(compute_checksums(env), expected, atol=1e-4)
    assert_same(restore_state(env, converted)[0], observation)
    np.testing.assert_allclose(compute_checksums(env), expected, atol=1e-4)
