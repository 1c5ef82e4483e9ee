"""Snapshots as values and as files, and the reader under damage."""

import collections
import copy
import dataclasses
import enum
import json
import os
import subprocess
import sys
import zlib

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from state.replay_assertions import assert_same, run_actions, sample_actions

from resim_envs import Snapshot, SnapshotError, make_vec, restore_state, save_state
from resim_envs.state.storage import read_tree, write_tree
from resim_envs.state.tree_nodes import is_same_tree

DTYPES = hnp.scalar_dtypes().filter(lambda dtype: dtype.kind not in "mM") | st.sampled_from(["U3", "S2"])
ATOMS = st.none() | st.booleans() | st.integers(-(2**130), 2**130) | st.text() | st.binary()
LEAVES = ATOMS | st.floats(allow_nan=False) | hnp.arrays(DTYPES, hnp.array_shapes(min_dims=0, min_side=0, max_side=3))
TREES = st.recursive(LEAVES, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(ATOMS, inner))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(TREES)
def test_a_tree_comes_back_as_it_was(tmp_path_factory, tree):
    path = tmp_path_factory.getbasetemp() / "tree"
    write_tree(path, "test", 1, tree)
    assert_same(read_tree(path, "test", 1), tree)


def test_rngs_scalars_and_strided_arrays(tmp_path):
    rng = np.random.Generator(np.random.MT19937(1))
    tree = [rng, np.float32(0.1), np.float64(2), float("nan"), np.arange(6).reshape(2, 3).T, np.array([None, "a"])]
    write_tree(tmp_path / "tree", "test", 1, tree)
    loaded = read_tree(tmp_path / "tree", "test", 1)
    assert is_same_tree(loaded, tree)
    assert [type(value) for value in loaded] == [type(value) for value in tree]
    assert loaded[0].random() == rng.random()
    loaded[4][0, 0] = 1


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "tree"
    write_tree(path, "test", 1, "old")
    with pytest.raises(TypeError, match="cannot store a object"):
        write_tree(path, "test", 1, [object()])
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"No space left.*tree"):
        write_tree(path, "test", 1, "new")
    assert read_tree(path, "test", 1) == "old"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("file_type", "version", "tree", "named"),
    [("checkpoint", 1, None, "checkpoint"), ("snapshot", 3, None, "format 3"), ("snapshot", 1, [], "contains a list")],
)
def test_another_file_type_or_format_is_named(file_type, version, tree, named, tmp_path):
    write_tree(tmp_path / "file", file_type, version, tree)
    with pytest.raises(ValueError, match=named):
        Snapshot.load(tmp_path / "file")


@pytest.fixture
def saved(tmp_path):
    envs = make_vec("CartPole-v1", 3)
    envs.reset(seed=0)
    snapshot = save_state(envs)
    snapshot.save(tmp_path / "state")
    return snapshot, tmp_path / "state"


@pytest.mark.parametrize(
    ("corrupt", "named"),
    [
        (lambda content: b"", "empty"),
        (lambda content: content[:10], "truncated"),
        (lambda content: content[:-1], "truncated"),
        (lambda content: content + b"\n", "damaged"),
        (lambda content: content.replace(b"CartPoleEnv", b"CartPoleEnw"), "checksum"),
        (lambda content: b"PK\x03\x04" + zlib.compress(bytes(10**7)), "not written by resim-envs"),
    ],
)
def test_corruption_is_named(saved, corrupt, named):
    _, path = saved
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(ValueError, match=named):
        Snapshot.load(path)


def test_a_file_of_format_1_cannot_make_or_call_other_objects(tmp_path, pytestconfig):
    snapshot = Snapshot.load(pytestconfig.rootpath / "tests/fixtures/snapshot-cartpole.resim")
    env = FIXTURES["cartpole"]()
    env.reset(seed=1)
    before = save_state(env)
    for value in [("instance", "subprocess:Popen", [], []), ("enum", "os:system", "true"), ("fixed", "eval")]:
        record = copy.deepcopy(snapshot._records[0])
        record["layers"][0][0]["state"] = value
        Snapshot(None, np.array([record])).save(tmp_path / "forged")
        with pytest.raises(SnapshotError):
            restore_state(env, Snapshot.load(tmp_path / "forged"))
        assert save_state(env) == before


def test_invalid_rows_from_a_file_raise(tmp_path):
    envs = make_vec("SparseReacher-v0", 2)
    envs.reset(seed=0)
    valid = save_state(envs)
    Snapshot(valid._task, valid._records[:, :-1]).save(tmp_path / "forged")
    with pytest.raises(SnapshotError):
        restore_state(envs, Snapshot.load(tmp_path / "forged"))
    assert save_state(envs) == valid


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs Linux")
def test_the_reader_survives_a_fuzz_under_a_memory_cap(tmp_path, pytestconfig):
    command = [sys.executable, "-m", "state.fuzz", "600", tmp_path]
    result = subprocess.run(command, cwd=pytestconfig.rootpath / "tests", check=True, stdout=subprocess.PIPE)
    counts = json.loads(result.stdout)
    assert min(counts["unreadable"], counts["mismatch"], counts["restored"]) > 3


def test_a_snapshot_is_a_batch(saved):
    snapshot, path = saved
    assert Snapshot.load(path) == snapshot
    assert [len(part) for part in (snapshot, snapshot[-1], snapshot[1:], snapshot[[0, 0]])] == [3, 1, 2, 2]
    assert Snapshot.concatenate(list(snapshot)) == snapshot[:] == snapshot[np.ones(3, bool)]
    assert snapshot[0] != snapshot[1]
    for bad in (3, (0, 0), None):
        with pytest.raises(IndexError):
            snapshot[bad]
    env = gym.make("SparseReacher-v0")
    env.reset()
    with pytest.raises(SnapshotError, match="different tasks"):
        Snapshot.concatenate([snapshot, save_state(env)])


FIXTURES = {
    "cartpole": lambda: gym.wrappers.NormalizeReward(gym.wrappers.FrameStackObservation(gym.make("CartPole-v1"), 2)),
    "reacher": lambda: gym.make("SparseReacher-v0"),
}


@pytest.mark.parametrize("name", FIXTURES)
def test_files_of_format_1_still_open(name, pytestconfig):
    """Each was saved after `reset(seed=0)` and the first 5 of these actions."""
    env, live = FIXTURES[name](), FIXTURES[name]()
    live.reset(seed=0)
    actions = sample_actions(live, 10)
    run_actions(live, actions[:5])
    restore_state(env, Snapshot.load(pytestconfig.rootpath / f"tests/fixtures/snapshot-{name}.resim"))
    for result, expected in zip(run_actions(env, actions[5:]), run_actions(live, actions[5:]), strict=True):
        np.testing.assert_allclose(result[0], expected[0], atol=1e-5)


class Color(enum.IntEnum):
    RED = 1


@dataclasses.dataclass(frozen=True, slots=True)
class Cell:
    row: int


Point = collections.namedtuple("Point", "x y")


def test_containers_keep_their_types(tmp_path):
    tree = [
        *(Point(1, Color.RED), Color.RED, Cell(2), {Cell(3)}, frozenset("ab"), collections.deque([1], 4)),
        *(collections.Counter("aab"), collections.OrderedDict(a=1), collections.defaultdict(list, a=[1])),
    ]
    write_tree(tmp_path / "tree", "test", 1, tree)
    loaded = read_tree(tmp_path / "tree", "test", 1)
    assert loaded == tree
    assert [type(value) for value in loaded] == [type(value) for value in tree]
    assert (loaded[0].y, loaded[5].maxlen, loaded[8].default_factory) == (Color.RED, 4, list)
