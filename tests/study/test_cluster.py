import contextlib
import importlib.util
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from resim_envs.study import load_results, sweep

pytestmark = pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="needs the extra ray")

# `ray start`, bound to loopback. By default it swaps 127.0.0.1 for the machine's outward address and listens on all.
LOOPBACK_ONLY = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
RAY = f"""
import os
from ray._private import services
from ray.scripts.scripts import main
services.get_node_ip_address = lambda *_: "127.0.0.1"
os.environ["{LOOPBACK_ONLY}"] = "0"
main()
"""


def kill_session(leader):
    """Kill a node. Ray gives its workers process groups of their own, but they stay in the session that we began."""
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.getsid(int(entry.name)) == leader.pid:
                os.kill(int(entry.name), signal.SIGKILL)
    leader.wait()


@pytest.fixture
def cluster(tmp_path, wait_until):
    """The address of a head and a second node with a core each, the environment for a driver, and that second node."""
    if sys.platform != "linux":
        pytest.skip("Ray supports clusters on Linux only")
    # Even with usage statistics off, Ray reports that they are off, and without this file it asks cloud metadata hosts.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    env = os.environ | {"HOME": str(tmp_path), "RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "off"}
    env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    env |= {"RAY_health_check_period_ms": "500", "RAY_health_check_initial_delay_ms": "0"}
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    # Ray's socket paths must be short, which pytest's directories are not.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temp, contextlib.ExitStack() as nodes:

        def start(name, *options):
            (tmp_path / name).mkdir()
            command = [sys.executable, "-c", RAY, "start", "--block", "--disable-usage-stats", "--num-cpus=1"]
            command += ["--node-ip-address=127.0.0.1", "--object-store-memory=80000000", "--min-worker-port=0"]
            command += ["--max-worker-port=0", "--dashboard-agent-listen-port=0", *options]
            node = subprocess.Popen(command, env=env | {"TMPDIR": str(tmp_path / name)}, start_new_session=True)
            nodes.callback(kill_session, node)
            return node

        head = start("head", "--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={temp}")
        wait_until(lambda: head.poll() is not None or any(Path(temp).glob("session_latest/sockets/raylet*")))
        assert head.poll() is None
        second = start("second", f"--address=127.0.0.1:{port}")
        yield f"127.0.0.1:{port}", env | {LOOPBACK_ONLY: "0"}, second


def test_a_node_killed_midway_changes_no_result(cluster, write_study, read_starts, wait_until, tmp_path):
    address, env, second = cluster
    study = write_study(f"[flags]\ngate = '{tmp_path / 'gate'}'\n[grid]\nrate = [1, 2, -1]", "seeds = [2, 3]")
    command = [sys.executable, "-m", "resim_envs.study.sweep", study, "--out", tmp_path / "ray", "--ray", address]
    driver = subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True)
    try:
        wait_until(lambda: any(tmp_path.glob("second/resim-*/job/run/progress.csv")) or driver.poll() is not None)
        wait_until(lambda: any(tmp_path.glob("head/resim-*/job/run/progress.csv")) or driver.poll() is not None)
        kill_session(second)
        (tmp_path / "gate").touch()
        errors = driver.communicate(timeout=180)[1]
    finally:
        driver.kill()
    assert "failed: main/rate--1__seed-2: the rate is negative" in errors
    assert driver.returncode == 1
    # Six runs and the lost one again, each in a node's own directory, on the script that was sent there.
    assert len(read_starts()) == 7
    assert {Path(start[3]).parent.parent.name for start in read_starts()} == {"head", "second"}
    assert sweep.main([study, "--out", str(tmp_path / "local")]) == 1
    assert load_results(tmp_path / "ray").runs.equals(load_results(tmp_path / "local").runs)

    command[3] = write_study("", "seeds = 1\nmemory_gb = 100_000", name="large")
    command[5] = tmp_path / "large"
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as driver:
        assert any("waiting for a node with memory_gb = 100000" in line for line in driver.stderr)
        driver.terminate()
    assert not (tmp_path / "large/main/seed-1/done").exists()


def test_a_dead_address_or_a_missing_file_is_rejected_at_once(write_study, tmp_path, get_error):
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        options = ["--out", tmp_path / "out", "--ray", f"127.0.0.1:{unlistening_socket.getsockname()[1]}"]
        error = get_error(sweep.main, write_study(""), *options)
        assert "no Ray cluster at 127.0.0.1" in error
        assert "use ray://" in error
        assert "'lib/*.py' matches nothing" in get_error(sweep.main, write_study("files = ['lib/*.py']"), *options)
