import json
import math
import random
import signal
import threading
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from runs import bandit_agent
from runs.bandit_agent import Args, Bandit, main, train
from runs.run_files import assert_same_tree, read_curves, read_files, read_rows

from resim_envs.runs import TrainingRun, load_checkpoint, load_run
from resim_envs.runs.global_rngs import get_global_rng_states
from resim_envs.runs.run_directory import read_config


class GlobalRngBandit(Bandit):
    def __init__(self):
        super().__init__()
        np.random.random()  # noqa: NPY002

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            np.random.RandomState(seed)  # raises from 2**32 on
        return super().reset(seed=seed)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, np.random.random() + random.random() + torch.rand(1).item(), *rest  # noqa: NPY002


class UnsavableBandit(Bandit):
    """Stands for a real device: neither saving its attributes nor replaying its actions repeats an observation."""

    def step(self, action):
        return np.random.default_rng().random(2, np.float32), *super().step(action)[1:]


@pytest.mark.parametrize("env_id", [Bandit, GlobalRngBandit])
def test_one_seed_fixes_a_run_with_or_without_a_resume(env_id):
    flags = {"env_id": env_id, "num_steps": 7, "quiet": True}
    expected = train(Args(run_dir="reference", total_timesteps=1400, **flags))
    train(Args(run_dir="a", total_timesteps=700, **flags))
    actual = train(Args(resume="a", total_timesteps=1400))
    assert read_rows(Path("a")) == read_rows(Path("reference"))
    assert read_curves(Path("a")) == read_curves(Path("reference"))
    assert_same_tree(load_run("a").checkpoint["actor"], load_run("reference").checkpoint["actor"])
    assert actual["eval_return"] == expected["eval_return"]
    assert train(Args(total_timesteps=1400, seed=2, **flags))["eval_return"] != expected["eval_return"]


def test_the_caller_s_global_rngs_and_thread_count_are_unchanged():
    states, thread_count = get_global_rng_states(), torch.get_num_threads()
    train(Args(env_id=GlobalRngBandit, threads=thread_count + 1))
    assert_same_tree(get_global_rng_states(), states)
    assert torch.get_num_threads() == thread_count


def test_the_python_call_and_the_command_give_the_same_run():
    main(["--preset", "slow", "--env-kwargs", '{"length": 4}', "--run-dir", "a"])
    train(Args(preset="slow", env_id=Bandit, env_kwargs={"length": np.int64(4)}, run_dir=Path("b")))
    assert load_run("a").args == load_run("b").args
    assert (read_rows(Path("a")), load_run("b").args["num_steps"]) == (read_rows(Path("b")), 20)


def test_a_task_that_is_a_python_object_must_be_passed_again():
    def make_env():
        return Bandit(3)

    train(Args(env_id=make_env, run_dir="a"))
    with pytest.raises(ValueError, match="pass that object again"):
        train(Args(resume="a", total_timesteps=400))
    with pytest.raises(ValueError, match="pass it again as env_id="):
        load_checkpoint(Args, "a", "bandit")
    assert train(Args(env_id=make_env, resume="a", total_timesteps=400))["global_step"] == 400
    assert load_checkpoint(Args, "a", "bandit", env_id=make_env)[0].make_eval_env().length == 3


def test_an_episode_without_the_success_key_is_a_failure():
    train(Args(run_dir="a", total_timesteps=2000, max_action=0.2, learning_rate=1))
    rows = read_rows(Path("a"))[10:]
    assert all(row["primary_success"] == row["primary_return"] for row in rows)
    assert all(row["eval_success"] == row["eval_return"] for row in rows)
    assert any(row["primary_success"] == "0.0" for row in rows)


def test_a_run_stays_within_its_budget():
    assert train(Args(total_timesteps=219))["global_step"] == 200
    with pytest.raises(ValueError, match="--total-timesteps is 19, but an epoch takes 20"):
        train(Args(total_timesteps=19))


def test_search_and_replay_steps_count_and_have_their_columns():
    with TrainingRun(Args(), "bandit") as run:
        run.end_epoch(0, search_steps=30)
        run.end_epoch(10, search_steps=1, replay_steps=5)
    columns = [[row[name] for name in ("global_step", "search_steps", "replay_steps")] for row in read_rows(run.dir)]
    assert columns == [["30", "30", "0"], ["46", "31", "5"]]


def test_the_callback_stops_a_run_that_can_then_be_resumed():
    metrics = train(Args(run_dir="a"), lambda metrics: metrics["losses/loss"] < 1 and metrics["epoch"] == 3)
    assert (metrics["global_step"], Path("a/finished.json").exists()) == (60, False)
    final_metrics = train(Args(resume="a"))
    assert final_metrics["global_step"] == 200
    np.testing.assert_equal(train(Args(resume="a")), final_metrics)


def test_a_task_without_snapshots_resumes_with_new_episodes(capsys):
    train(Args(env_id=UnsavableBandit, run_dir="a", quiet=True, checkpoint_seconds=0))
    assert capsys.readouterr().err.count("a resume will start new episodes") == 1
    assert train(Args(resume="a", total_timesteps=400))["global_step"] == 400
    assert "its episodes start anew" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("part", "error_type"),
    [({"lock": threading.Lock()}, (TypeError, ValueError)), (3, TypeError), (torch.tensor(math.inf), ArithmeticError)],
)
def test_state_that_cannot_be_saved_fails_before_the_first_step(part, error_type):
    with pytest.raises(error_type), TrainingRun(Args(run_dir="a"), "bandit") as run:
        run.register_state(part=part)
    assert not Path("a").exists()


def test_registered_state_is_restored_in_place():
    @dataclass
    class State:
        count: int = 0
        array: np.ndarray = field(default_factory=lambda: np.zeros(2))
        visits: Counter = field(default_factory=Counter)

    with TrainingRun(Args(run_dir="a"), "bandit") as run:
        run.register_state(state=State(3, np.ones(2), Counter({(1, 2): 4})), log_alpha=torch.ones(1))
        run.end_epoch(1)
        run.finish()
    state, log_alpha = State(), torch.zeros(1, requires_grad=True)
    array, visits = state.array, state.visits
    with TrainingRun(Args(resume="a"), "bandit") as run:
        run.register_state(state=state, log_alpha=log_alpha)
    assert (state.count, list(array), visits, log_alpha.item()) == (3, [1, 1], Counter({(1, 2): 4}), 1)


def test_a_nan_loss_leaves_the_last_good_checkpoint():
    with pytest.raises(FloatingPointError, match="losses/value_loss is nan"):  # noqa: SIM117
        with TrainingRun(Args(run_dir="a", checkpoint_seconds=0), "bandit") as run:
            run.register_state(weights=(weights := np.ones(1)))
            run.end_epoch(1, {"losses/value_loss": 1.0})
            weights[:] = math.nan
            run.end_epoch(1, {"losses/value_loss": math.nan})
    assert load_run("a").checkpoint["weights"] == 1


def test_a_rejected_resume_leaves_the_directory_unchanged(monkeypatch):
    train(Args(run_dir="a"))
    files = read_files(Path("a"))
    with pytest.raises(ValueError, match="--plot-coordinates"):
        train(Args(resume="a", total_timesteps=400, plot_coordinates=(0, 9)))
    monkeypatch.setattr(bandit_agent, "Actor", lambda: torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="does not match this agent"):
        train(Args(resume="a", total_timesteps=400))
    assert read_files(Path("a")) == files


def test_an_error_in_the_task_closes_all_environments_and_its_advice_works(capsys):
    open_envs, failing_states = set(), []

    class UnstableBandit(Bandit):
        def __init__(self):
            super().__init__()
            open_envs.add(id(self))

        def close(self):
            open_envs.discard(id(self))

        def step(self, action):
            observation, *rest = super().step(action)
            if observation[0] in failing_states or (Path("a/checkpoint.bin").exists() and not failing_states):
                failing_states.append(observation[0])
                raise OSError("the solver did not converge")
            return observation, *rest

    gym.register("UnstableBandit-v0", lambda: UnstableBandit())
    for flags in ("--env-id UnstableBandit-v0 --total-timesteps 2000 --checkpoint-seconds 0 --run-dir a", "--resume a"):
        with pytest.raises(SystemExit, match="1"):
            main([*flags.split(), "--eval-fraction", "0"])
        output = capsys.readouterr().err
        assert "Traceback" in output and "did not converge" in output and "--resume a --reseed 1" in output
    main(["--resume", "a", "--reseed", "1", "--eval-fraction", "0.2"])
    assert (Path("a/finished.json").exists(), open_envs) == (True, set())


def test_sigterm_writes_the_checkpoint_although_the_simulator_s_process_has_exited(monkeypatch):
    def end_simulator(metrics):
        if metrics["epoch"] == 3:
            signal.raise_signal(signal.SIGTERM)
            monkeypatch.setattr("resim_envs.runs.training_run.save_state", lambda envs: raise_broken_pipe())

    def raise_broken_pipe():
        raise BrokenPipeError

    with pytest.raises(SystemExit, match="143"):
        train(Args(run_dir="a"), end_simulator)
    assert load_run("a").checkpoint["run"]["counters"]["epoch"] == 3


def test_the_config_records_the_code_and_a_change_on_resume(copy_path, capsys):
    copy_path.write_text("from runs.bandit_agent import Bandit\n")
    train(Args(env_id="my_agent:Bandit", ends_on_success=True, run_dir="a"))
    first = read_config(Path("a")).provenance
    assert (first["success_criterion"], first["versions"]["torch"]) == ("terminated", torch.__version__)
    copy_path.write_text("from runs.bandit_agent import Bandit  # edited\n")
    train(Args(resume="a", total_timesteps=400))
    second = read_config(Path("a")).provenance
    assert first["source_hashes"]["my_agent"] != second["source_hashes"]["my_agent"]
    assert (first["changed_on_resume"], second["changed_on_resume"]) == (False, True)
    assert "have changed" in capsys.readouterr().err


def test_a_run_of_format_1_resumes_through_the_agent_s_hooks():
    @dataclass
    class MigratingArgs(Args):
        @staticmethod
        def get_format_1_flags(flags):
            return {"max_action": 0.75}

        def migrate_checkpoint(self, state):
            return {"actor": {"action": state["weights"]}, "envs": None, "rng": state["rng"]}

    Path("a").mkdir()
    for path in (Path(__file__).parents[1] / "fixtures" / "run-bandit").iterdir():
        Path("a", path.name).write_bytes(path.read_bytes())
    old_rows = read_rows(Path("a"))
    assert load_checkpoint(MigratingArgs, "a", "bandit")[1]["actor"]["action"] == 0.5
    assert train(MigratingArgs(resume="a", total_timesteps=2000))["epoch"] == 100
    assert (read_rows(Path("a"))[:2], load_run("a").checkpoint["actor"]["action"]) == (old_rows, 0.75)
    assert json.loads(Path("a/config.json").read_text())["format"] == 2
