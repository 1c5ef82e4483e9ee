from collections import Counter

import pytest

from resim_envs.study import sweep
from resim_envs.study.definition import load_study

HEAD = 'command = ["python", "train.py"]\nseeds = 2\n'


def load_text(tmp_path, text):
    (tmp_path / "s.toml").write_bytes(text.encode())
    return load_study(str(tmp_path / "s.toml"))


def test_the_thesis_study_is_its_design_seed_by_seed():
    study = load_study("thesis")
    jobs = study.list_jobs()
    assert [job.seed for job in jobs] == [seed for seed in range(1, 11) for _ in range(37)]
    settings = Counter((job.flags["goal-features"], job.flags["total-timesteps"]) for job in jobs)
    assert settings == {(True, 500_000): 210, (False, 2_000_000): 160}

    def list_cells(jobs):
        return {(job.factors["task"], job.factors["icm_weight"], job.factors["algo"]) for job in jobs}

    conditions = [("exp2", "0"), ("exp2", "0.1"), ("exp1", "0.1"), ("exp1", "0.2")]
    expected_cells = {(*condition, algo) for condition in conditions for algo in ("g", "sg+", "sg-", "sg")}
    assert (
        list_cells(study.list_jobs(["no-goal-features"]))
        == list_cells(load_study("thesis-full").list_jobs())
        == expected_cells
    )
    assert list_cells(study.list_jobs(["goal-features"])) - expected_cells == {
        *(("exp0", "0.1", algo) for algo in ("none", "her", "g")),
        *((task, "0.1", "uniform") for task in ("exp1", "exp2")),
    }


def test_flags_become_arguments(tmp_path):
    flags = '[flags]\non = true\noff = false\nsteps = 5e5\nsizes = [8, 9]\nkwargs = { a = "b c" }\nlr_max = 1\n'
    (job, _) = load_text(tmp_path, HEAD + flags + "[grid]\nlr-max = [0.5]").list_jobs()
    expected = ["--on", "--no-off", "--steps", "500000", "--sizes", "8", "9", "--kwargs", '{"a": "b c"}']
    assert job.build_arguments() == [*expected, "--lr-max", "0.5", "--seed", "1"]


def test_grids_are_joined_without_repeats_and_growing_them_keeps_the_names(tmp_path):
    small = load_text(tmp_path, HEAD + "[grid]\na = [1, 2]").list_jobs()
    large = load_text(tmp_path, HEAD + "[[grid]]\na = [2, 1.0]\n[[grid]]\na = 1\n[[grid]]\nb = 'x'").list_jobs()
    assert len(large) == 6
    assert {job.key for job in small} < {job.key for job in large}
    assert large[2].factors == {"a": "default", "b": "x"}


def test_any_level_gets_a_safe_and_unique_directory(tmp_path):
    levels = ["a/b", "a:b", "A/B", "../..", "x" * 300, "x" * 301]
    names = [job.name for job in load_text(tmp_path, HEAD + f"[grid]\nenv-id = {levels}").list_jobs()]
    assert len({name.lower() for name in names}) == 12
    assert all("/" not in name and name[0] != "." and len(name) < 150 for name in names)


@pytest.mark.parametrize(
    "levels", [["1.1", "1.10"], ["64,64", "64.64"], ["007", "7"], ["1e3", "1000"], ["True", "true"], ["SG", "sg"]]
)
def test_text_levels_stay_as_typed(levels, tmp_path):
    jobs = load_text(tmp_path, HEAD + f"[grid]\nalgo = {levels}").list_jobs()[:2]
    assert [job.factors["algo"] for job in jobs] == [job.build_arguments()[1] for job in jobs] == levels
    assert jobs[0].name.lower() != jobs[1].name.lower()


def test_each_task_and_method_has_its_own_flags_and_agent(tmp_path):
    text = """
        agent = "ppo_icm_resim"
        seeds = 1
        tasks.maze.flags = { env-id = "Maze", total-timesteps = 10 }
        tasks.arm = { flags = { env-id = "Arm", total-timesteps = 20 }, report = { threshold = 3 } }
        methods.ppo.flags = { algo = "none" }
        methods.sac = { agent = "sac_her_resim", tasks = { arm = { total-timesteps = 5 } } }
    """
    study = load_text(tmp_path, text)
    assert [(job.name, job.agent, job.flags) for job in study.list_jobs()] == [
        ("maze__method-ppo__seed-1", "ppo_icm_resim", {"env-id": "Maze", "total-timesteps": 10, "algo": "none"}),
        ("arm__method-ppo__seed-1", "ppo_icm_resim", {"env-id": "Arm", "total-timesteps": 20, "algo": "none"}),
        ("arm__method-sac__seed-1", "sac_her_resim", {"env-id": "Arm", "total-timesteps": 5}),
    ]
    assert study.parts["main"].task_scoring == {"arm": {"threshold": 3}}


def test_a_file_saved_on_windows_is_the_same_study(tmp_path):
    text = HEAD + '[grid]\nlabel = """a\nb"""\n'
    assert load_text(tmp_path, "\ufeff" + text.replace("\n", "\r\n")) == load_text(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seeds = 1", "needs either agent"),
        (HEAD[:20], "s.toml: "),
        (HEAD.replace("seeds", "seed"), "did you mean 'seeds'"),
        (HEAD.replace("2", "[1, 1]"), "distinct"),
        (HEAD.replace("2", "true"), "seeds must be"),
        ('command = "python train.py"', "command must be a list"),
        ('agent = "ppo_icm"\nseeds = 1', "did you mean 'ppo_icm_resim'"),
        ("format = 2\n" + HEAD, "format 2 is unknown"),
        (HEAD + "[grid]\na = []", "a has no values"),
        (HEAD + "[grid]\nseed = [1, 2]", "the sweep sets it"),
        (HEAD + '[flags]\n"--a" = 1', "leading dashes"),
        (HEAD + "[flags]\nday = 2020-01-01", "in quotes"),
        (HEAD + "[report]\ntreshold = 1", "did you mean 'threshold'"),
        (HEAD + '[parts."../up"]', "cannot be a part"),
        (HEAD + "[grid]\n" + "".join(f"a{n} = [1, 2]\n" for n in range(99)), "more than 100,000 runs"),
        (HEAD + "[report]\nscore_range = [1, 1]", "LOW < HIGH"),
        (HEAD + "[grid]\na = [1, '1']", "give the same level"),
        (HEAD + "[tasks.a]\n[grid]\nenv-id = 'b'", "both set the task"),
        (HEAD + "[tasks.maze]\n[methods.m.tasks.mace]", "did you mean 'maze'"),
        (HEAD + "[[analysis.contrasts]]\nname = 'x'\nweights = { algo = 1 }", "weights must be like"),
        (HEAD + "memory_gb = 0", "memory_gb is 0"),
        ("a = " + "[" * 5000, "nested"),
        ("#" * 2**21, "larger than 1 MB"),
    ],
    ids=lambda value: value[-20:],
)
def test_bad_study_files(text, message, tmp_path, get_error):
    (tmp_path / "s.toml").write_text(text)
    assert message in get_error(sweep.main, tmp_path / "s.toml", "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["theses"], "did you mean 'thesis'"),
        (["absent.toml"], "no study file"),
        (["thesis", "--only", "goal-feature"], "did you mean 'goal-features'"),
        (["thesis", "--run", "x"], "unknown run"),
        (["thesis", "--workers", "0"], "at least 1"),
        (["thesis", "--gpus", "1"], "needs --ray"),
    ],
)
def test_bad_options(argv, message, get_error):
    assert message in get_error(sweep.main, *argv)
