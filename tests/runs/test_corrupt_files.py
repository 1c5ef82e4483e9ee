"""Damaged files of a run are rejected by name, and stay as they are."""

import json
import shutil
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from runs.run_files import read_files, read_rows
from runs.toy_agent import Args, train

from resim_envs.runs import Run, load_run
from resim_envs.state.storage import CHECKSUM, read_tree, write_tree


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return train(Args(run_dir=str(tmp_path_factory.mktemp("run")), quiet=True)).dir


@pytest.fixture
def run_dir(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def extend_run(run_dir, **flags):
    return train(Args(resume=str(run_dir), total_timesteps=150, quiet=True, **flags))


def remove_line(data, number):
    lines = data.splitlines(keepends=True)
    return b"".join(lines[:number] + lines[number + 1 :])


CORRUPTIONS = [
    ("config.json", lambda data: b"", "not JSON"),
    ("config.json", lambda data: data[:100], "not JSON"),
    ("config.json", lambda data: b"\xff" * 10, "not JSON"),
    ("config.json", lambda data: b"[" * 100_000, "not JSON"),
    ("config.json", lambda data: b" " * 2**21, "larger than"),
    ("config.json", lambda data: b"[]", "must contain"),
    ("config.json", lambda data: data.replace(b'"args"', b'"arsg"'), "must contain"),
    ("config.json", lambda data: data.replace(b'"format": 2', b'"format": 3'), "has format 3"),
    ("config.json", lambda data: data.replace(b'"width": 2,', b""), "saved with --width 2"),
    ("checkpoint.bin", lambda data: b"", "empty"),
    ("checkpoint.bin", lambda data: data[:-9], "truncated"),
    ("checkpoint.bin", lambda data: data.replace(b"position", b"posltion"), "checksum"),
    ("checkpoint.bin", lambda data: b"\x80\x04cos\nsystem\n.", "not written by"),
    ("progress.csv", lambda data: b"", "header"),
    ("progress.csv", lambda data: data.replace(b",", b";"), "comma-separated"),
    ("progress.csv", lambda data: data[:-30], "row 10 of 10"),
    ("progress.csv", lambda data: remove_line(data, 3), "row 10 of 10"),
    ("progress.csv", lambda data: remove_line(data, 3) + b"11,110,0,1,0,0\n", "added, removed"),
]


@pytest.mark.parametrize(("name", "corrupt", "cause"), CORRUPTIONS)
def test_a_damaged_file_is_named_and_nothing_changes(run_dir, name, corrupt, cause):
    (run_dir / name).write_bytes(corrupt((run_dir / name).read_bytes()))
    before = read_files(run_dir)
    with pytest.raises(ValueError, match=cause) as caught:
        extend_run(run_dir)
    assert name in str(caught.value)
    assert read_files(run_dir) == before


def test_files_saved_on_windows_resume(run_dir):
    for name in ("config.json", "progress.csv"):
        (run_dir / name).write_bytes(b"\xef\xbb\xbf" + (run_dir / name).read_bytes().replace(b"\n", b"\r\n"))
    extend_run(run_dir)
    assert [row["global_step"] for row in read_rows(run_dir)] == [str(step) for step in range(10, 160, 10)]


def test_deleted_logs_start_again_at_the_checkpoint(run_dir):
    for path in [run_dir / "progress.csv", *run_dir.glob("events.*")]:
        path.unlink()
    extend_run(run_dir)
    assert [row["epoch"] for row in read_rows(run_dir)] == ["11", "12", "13", "14", "15"]


def test_a_checkpoint_that_does_not_match_the_agent_is_named(run_dir, tmp_path):
    with Run(Args(run_dir=str(tmp_path / "new")), agent="toy") as run:
        run.restore(lambda state: state["critic"])
    with pytest.raises(ValueError, match=r"does not match.*critic"), Run(Args(resume=str(run_dir)), agent="toy") as run:
        run.restore(lambda state: state["critic"])


def test_another_run_s_checkpoint_is_rejected(run_dir, tmp_path):
    other = train(Args(run_dir=str(tmp_path / "other"), seed=2)).dir
    shutil.copy(other / "checkpoint.bin", run_dir)
    with pytest.raises(ValueError, match=r"saved with --seed 2, but config\.json says 1"):
        load_run(run_dir)


@pytest.mark.parametrize(("directory", "module"), [(".", "bundled"), ("..", "run.bundled")])
def test_a_module_that_came_with_the_directory_is_not_imported(run_dir, monkeypatch, directory, module):
    (run_dir / "bundled.py").touch()
    config = json.loads((run_dir / "config.json").read_text())
    config["args"]["env_id"] = f"{module}:Task-v0"
    (run_dir / "config.json").write_text(json.dumps(config))
    monkeypatch.chdir(run_dir / directory)
    with pytest.raises(ValueError, match="names code inside"):
        load_run(run_dir)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(edits=st.lists(st.tuples(st.integers(0, 5000), st.sampled_from(b'0129-.,e"[]{}\xff')), min_size=1, max_size=3))
def test_the_reader_survives_edits_that_keep_the_checksum_right(original, tmp_path_factory, edits):
    run_dir = shutil.copytree(original, tmp_path_factory.getbasetemp() / "fuzzed", dirs_exist_ok=True)
    data = bytearray((original / "checkpoint.bin").read_bytes()[: -CHECKSUM.size])
    for position, byte in edits:
        data[position % len(data)] = byte
    (run_dir / "checkpoint.bin").write_bytes(data + CHECKSUM.pack(zlib.crc32(data)))
    try:
        assert load_run(run_dir).args == load_run(original).args
    except ValueError as error:
        assert "checkpoint.bin" in str(error)


@pytest.mark.parametrize(
    ("part", "key", "value"),
    [
        ("state", "weights", {"__tensor__": "text"}),
        ("logs", "step", None),
        ("logs", "sums", {"a": 1}),
        ("logs", "events", {"a": "b"}),
        ("logs", "progress", {}),
    ],
)
def test_a_well_formed_checkpoint_with_impossible_parts_is_rejected(run_dir, part, key, value):
    tree = read_tree(run_dir / "checkpoint.bin", "checkpoint", 1)
    tree[part][key] = value
    write_tree(run_dir / "checkpoint.bin", "checkpoint", 1, tree)
    with pytest.raises(ValueError, match=r"checkpoint\.bin"):
        extend_run(run_dir)
