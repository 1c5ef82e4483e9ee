"""The PPO agent's algorithm, piece by piece, and on every type of space."""

import itertools
import sys
from contextlib import ExitStack
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from ppo_tasks import CueRecall, GridGoal, MatchSignal
from resim_agents import ppo_icm_resim as ppo

from resim_envs.curriculum import UniformStates
from resim_envs.learning import Rollout, relabel_rollout
from resim_envs.runs import TrainingRun, evaluate, load_run, resolve_args

pytestmark = pytest.mark.filterwarnings("ignore:update.. was never called")
GRID_GOAL = {"env_id": GridGoal, "env_kwargs": {"max_episode_steps": 12}}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def make_trainer():
    with ExitStack() as stack:

        def make(**flags):
            args = resolve_args(ppo.Args(quiet=True, eval_fraction=0, **flags), ppo.PRESETS, ppo.get_task_defaults)
            return ppo.Trainer(args, stack.enter_context(TrainingRun(args, ppo.AGENT)))

        yield make


def train(**flags):
    return ppo.train(ppo.Args(**{"quiet": True, "plots": "never", "run_dir": "run"} | flags))


def collect_batch(trainer):
    return trainer.learner.make_batch(trainer.collect_rollout(trainer.args.num_steps))[0]


def get_weights(module):
    return torch.nn.utils.parameters_to_vector(module.parameters()).detach()


def test_it_solves_the_hardest_reacher_and_its_policy_loads():
    metrics = train(algo="sg", target_return=24)
    assert metrics["solved"] and metrics["global_step"] < 300_000
    assert (
        evaluate(ppo.load_policy("run"), partial(gym.make, "SparseReacher-exp2", goal_dict=True), 50).mean_return > 21
    )


@pytest.mark.parametrize(
    ("observation_space", "action_space"),
    [
        (spaces.Discrete(700, start=-3), spaces.MultiDiscrete([3, 2], start=[1, -1])),
        (spaces.MultiDiscrete([3, 40]), spaces.Box(0, 5, (2,), np.int64)),
        (spaces.MultiBinary((2, 3)), spaces.Box(-2, 3, (1, 2), np.float16)),
        (spaces.Box(0, 255, (3, 16, 18), np.uint8), spaces.Discrete(2)),
        (spaces.Box(0, 9, (4, 4), np.uint8), spaces.MultiBinary(1)),
        (spaces.Tuple([spaces.Discrete(2), spaces.Box(-1, 1, (), np.float16)]), spaces.Discrete(3, start=5)),
        (
            spaces.Dict(
                image=spaces.Box(0, 1, (8, 8, 2)), name=spaces.Text(5), pose=spaces.Box(-9, 9, (2, 3), np.int8)
            ),
            spaces.Discrete(2),
        ),
    ],
    ids=lambda space: type(space).__name__,
)
def test_it_learns_on_any_space_and_exports_the_same_actions(observation_space, action_space):
    env_id = partial(MatchSignal, observation_space, action_space)
    flags = {"num_envs": 8, "num_steps": 16, "learning_rate": 2e-3, "gamma": 0.0, "temperature": 0}
    args = resolve_args(
        ppo.Args(env_id=env_id, total_timesteps=1200, quiet=True, **flags), ppo.PRESETS, ppo.get_task_defaults
    )
    with TrainingRun(args, ppo.AGENT, min_epoch_steps=128) as run:
        trainer = ppo.Trainer(args, run)
        while not run.should_stop:
            trainer.run_epoch(16)
        assert run.finish(trainer.policy)["eval_return"] == 5
    module, (example,) = trainer.policy.make_export_module()
    exported = torch.export.export(module, (example,)).module()
    observations = torch.utils._pytree.tree_map(torch.Tensor.numpy, example)
    np.testing.assert_allclose(exported(example).detach(), trainer.policy(observations), atol=1e-2)


def test_memory_solves_cue_recall_where_the_plain_agent_stays_at_chance():
    flags = {"env_id": CueRecall, "env_kwargs": {"delay": 3}, "num_steps": 16, "sequence_length": 8, "algo": "s"}
    assert train(**flags, recurrent=True, total_timesteps=20_000, target_success=0.98)["solved"]
    del flags["sequence_length"]
    assert train(**flags, total_timesteps=6000, run_dir="plain")["eval_success"] < 0.65


def test_a_recurrent_minibatch_reproduces_the_rollouts_probabilities(make_trainer):
    trainer = make_trainer(env_id=CueRecall, recurrent=True, num_steps=21, sequence_length=8, num_envs=3)
    trainer.agent.actor[-1].weight.data *= 300
    trainer.collect_rollout(4)
    batch = collect_batch(trainer)
    assert batch.log_probs.std() > 0.05
    for minibatch in ppo.iterate_minibatches(trainer.args, batch, trainer.rng):
        log_ratio = ppo.compute_loss(trainer.args, trainer.agent, minibatch)[1]["log_ratio"]
        assert log_ratio.abs().max() < 1e-5


def test_it_learns_a_goal_task_with_unsigned_goals():
    assert train(**GRID_GOAL, total_timesteps=30_000, target_success=0.9)["solved"]


def test_advantages_on_a_worked_example():
    column = np.array([[0], [1], [0], [0]], bool)
    rollout = Rollout(*[None] * 5, column, np.roll(column, 1), None, None)  # terminated in step 1, truncated in step 2
    rewards, values, next_values = np.array([[1.0, 2, 3, 4], [1, 1, 1, 1], [2, 10, 20, 40]])[..., None]
    advantages = ppo.estimate_advantages(ppo.Args(gamma=0.5, gae_lambda=0.5), rollout, rewards, values, next_values)
    assert advantages.ravel().tolist() == [1 + 0.25 * 1, 1, 12, 23]


@pytest.mark.parametrize(
    ("env_id", "limit", "is_bootstrapped"), [("Pendulum-v1", 3, True), ("SparseReacher-v0", 0, False)]
)
def test_the_value_of_the_true_final_observation_counts_on_truncation_alone(
    make_trainer, env_id, limit, is_bootstrapped
):
    env_kwargs = {"max_episode_steps": limit} if limit else {}
    trainer = make_trainer(env_id=env_id, env_kwargs=env_kwargs, num_steps=52, icm_weight=0, critic_gain=1)
    rollout, agent, args = trainer.collect_rollout(52), trainer.agent, trainer.args
    _, advantages = trainer.learner.make_batch(rollout)
    values, next_values = (
        agent.critic(torch.from_numpy(agent.normalizer.normalize(np.concatenate(rows))))
        .detach()
        .numpy()
        .reshape(52, -1)
        for rows in rollout[:2]
    )
    step = (limit or 50) - 1
    expected = (
        args.reward_scale * rollout.rewards[step] + is_bootstrapped * args.gamma * next_values[step] - values[step]
    )
    np.testing.assert_allclose(advantages[step], expected, atol=1e-4)
    assert np.abs(next_values[step] - values[step + 1]).max() > 0.01, "the final observation is not the next start"


def test_no_transition_spans_a_reset_and_every_episode_is_logged(make_trainer):
    trainer = make_trainer(num_steps=120, critic_gain=1)
    trainer.run_epoch(120)
    trainer.observations = trainer.agent.normalizer.flatten(trainer.envs.reset()[0])
    rollout = trainer.collect_rollout(120)
    np.testing.assert_array_equal(rollout.observations[..., 6] - 1, rollout.next_observations[..., 6])  # the clock
    assert rollout.terminated.sum(axis=0).max() > 2, "S episodes are short"
    assert trainer.run.episodes.summarize()[0] == 12


@pytest.mark.parametrize("preset", ["fast", "thesis"])
def test_reordering_sub_environments_leaves_reward_scaling_unchanged(make_trainer, preset):
    task, curiosity = np.random.default_rng(0).exponential(size=(2, 50, 18)) * np.arange(18)
    order = np.random.default_rng(1).permutation(18)
    original, reordered = (
        make_trainer(preset=preset).learner.mix_rewards(task[:, columns], curiosity[:, columns], True)
        for columns in (slice(None), order)
    )
    np.testing.assert_allclose(original[:, order], reordered, atol=1e-9)


def test_the_thesis_mixes_standardized_rewards_and_can_exclude_s_episodes(make_trainer):
    task, curiosity = np.random.default_rng(0).exponential(size=(2, 50, 18))
    mixed = make_trainer(preset="thesis", icm_reward_on_s=False).learner.mix_rewards(task, curiosity, True)
    task, curiosity = ((each - each.mean()) / each.std() for each in (task, curiosity))
    np.testing.assert_allclose(mixed[:, :12], (0.9 * task + 0.1 * curiosity)[:, :12], atol=1e-9)
    np.testing.assert_allclose(mixed[:, 12:], task[:, 12:], atol=1e-9)


@pytest.mark.parametrize("in_swings", [True, False])
def test_swings_can_ignore_the_curiosity_reward_that_the_loss_keeps(make_trainer, in_swings):
    trainer = make_trainer(preset="thesis", icm_reward_in_swings=in_swings)
    learner, rollout = trainer.learner, trainer.collect_rollout(50)
    first_batch, first_advantages = learner.make_batch(rollout)
    torch.nn.init.normal_(learner.icm.forward_model[-1].weight)
    second_batch, second_advantages = learner.make_batch(rollout)
    assert not torch.allclose(first_batch.advantages, second_batch.advantages)
    assert np.allclose(first_advantages, second_advantages, atol=1e-6) != in_swings


def test_icm_can_exclude_s_episodes_from_its_training(make_trainer):
    weights = []
    for shift in (0, 1):
        trainer = make_trainer(icm_train_on_s=False)
        batch, initial_weights = collect_batch(trainer), get_weights(trainer.learner.icm)
        is_s = torch.arange(18).ge(12).repeat_interleave(50)
        trainer.learner.update(batch._replace(next_inputs=batch.next_inputs + shift * is_s[:, None]), trainer.rng)
        weights.append(get_weights(trainer.learner.icm))
    assert torch.equal(*weights)
    assert not torch.equal(initial_weights, weights[0])


def test_the_thesis_preset_is_table_3_1_and_flags_override_it(make_trainer):
    trainer = make_trainer(preset="thesis", icm_weight=0.2)
    agent, args, icm = trainer.agent, trainer.args, trainer.learner.icm
    networks = agent.trunk, agent.actor, agent.critic, icm.state_encoder, icm.forward_model
    assert [len(list(network.parameters())) // 2 for network in networks] == [5, 1, 3, 3, 3]
    assert (args.total_timesteps, args.icm_weight, agent.features.output_size) == (22_500_000, 0.2, 11)
    minibatches = list(ppo.iterate_minibatches(args, ppo.Batch(*torch.arange(4500).expand(10, -1)), trainer.rng))
    assert [len(minibatch.inputs) for minibatch in minibatches] == [5000] * 18
    assert (torch.cat([minibatch.inputs for minibatch in minibatches]).bincount() == 20).all()
    trainer.collect_rollout(250)
    trainer.envs.update(np.sign(np.arange(250) % 50 - 6.5)[:, None] * np.ones(18))  # S+ episodes last 43 steps
    trainer.observations = agent.normalizer.flatten(trainer.envs.reset()[0])
    assert len(collect_batch(trainer).inputs) == 15 * 250 + 3 * 5 * 43


@pytest.mark.parametrize("clip_vloss", [False, True])
def test_the_loss_is_cleanrls(make_trainer, clip_vloss):
    trainer = make_trainer(noise="learned", ent_coef=0.3, clip_vloss=clip_vloss)
    agent, args, batch = trainer.agent, trainer.args, collect_batch(trainer)
    for parameter in agent.parameters():
        parameter.data += 0.06 * torch.randn_like(parameter)
    normal = torch.distributions.Normal(args.action_scale * agent.actor(batch.inputs), agent.head.log_std.exp())
    ratio, values = (normal.log_prob(batch.actions).sum(1) - batch.log_probs).exp(), agent.critic(batch.inputs)[:, 0]
    clipped_ratio, clipped_values = ratio.clamp(0.8, 1.2), batch.values + (values - batch.values).clamp(-0.2, 0.2)
    assert 0 < (ratio != clipped_ratio).sum() < len(ratio) and (values != clipped_values).any()
    errors = (values - batch.returns) ** 2
    errors = torch.maximum(errors, (clipped_values - batch.returns) ** 2) if clip_vloss else errors
    policy_losses = torch.maximum(-ratio * batch.advantages, -clipped_ratio * batch.advantages)
    expected = (policy_losses + args.vf_coef * errors - 0.3 * normal.entropy().sum(1)).mean()
    torch.testing.assert_close(ppo.compute_loss(args, agent, batch)[0], expected)


def test_target_kl_ends_the_passes_early(make_trainer):
    step_counts = []
    for target_kl in (None, 1e-9):
        trainer = make_trainer(update_epochs=3, target_kl=target_kl)
        trainer.learner.update(collect_batch(trainer), trainer.rng)
        step_counts.append(trainer.learner.optimizer.state[trainer.agent.actor[0].weight]["step"])
    assert step_counts == [12, 4]


@pytest.mark.parametrize("shift", [-500, 500])
def test_weights_and_metrics_stay_finite_at_extreme_probability_ratios(make_trainer, shift):
    trainer = make_trainer()
    batch = collect_batch(trainer)
    trainer.learner.update(batch._replace(log_probs=batch.log_probs + shift), trainer.rng)
    assert get_weights(trainer.agent).isfinite().all()
    assert 400 < trainer.learner.metrics["losses/approx_kl"] < np.inf


def test_her_relabels_each_episode_with_its_final_achieved_goal(make_trainer):
    trainer = make_trainer(algo="her", num_steps=100)
    rollout, normalizer = trainer.collect_rollout(100), trainer.agent.normalizer
    relabeled = relabel_rollout(rollout, trainer.goal_env, normalizer)
    achieved = rollout.next_observations[..., normalizer.achieved_goal].reshape(2, 50, 18, 2)
    goals = relabeled.observations[..., normalizer.desired_goal].reshape(2, 50, 18, 2)
    assert (goals == achieved[:, -1:]).all()
    is_near = np.linalg.norm(achieved - goals, axis=-1).reshape(100, 18) < 0.005
    np.testing.assert_allclose(relabeled.rewards, is_near - np.square(rollout.actions).sum(axis=-1), atol=1e-6)
    np.testing.assert_array_equal(relabeled.terminated, rollout.terminated)


def test_her_recomputes_the_termination_with_the_reward(make_trainer):
    trainer = make_trainer(**GRID_GOAL, algo="her")
    rollout = trainer.collect_rollout(64)
    relabeled = relabel_rollout(rollout, trainer.goal_env, trainer.agent.normalizer)
    np.testing.assert_array_equal(relabeled.terminated, relabeled.rewards == 1)
    assert rollout.truncated.any() and relabeled.terminated[rollout.done].all()


def test_her_refuses_a_reward_function_that_takes_no_batches():
    with pytest.raises(ValueError, match=r"compute_reward.*batches"):
        train(env_id=GridGoal, env_kwargs={"takes_batches": False, "max_episode_steps": 9}, algo="her")


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["observation", "reward"])
def test_a_non_finite_value_is_reported_as_the_tasks_and_never_saved(name, value):
    calls = itertools.count()

    def corrupt(each):
        return each + value if next(calls) == 300 else each

    wrapper = partial(gym.wrappers.TransformReward, func=corrupt)
    if name == "observation":
        wrapper = partial(gym.wrappers.TransformObservation, func=corrupt, observation_space=None)
    flags = {"algo": "none", "num_envs": 4, "num_steps": 16, "checkpoint_seconds": 0, "eval_fraction": 0}
    with pytest.raises(FloatingPointError, match=f"the task returned {value} in its {name}"):
        train(env_id="Pendulum-v1", wrappers=[wrapper], **flags)
    assert all(tensor.isfinite().all() for tensor in load_run("run").checkpoint["agent"].values())


def test_strategies_come_from_the_working_directory_or_as_objects_and_combine(make_trainer, tmp_path, monkeypatch):
    code = (
        "from resim_envs.curriculum import *\nclass Mine(AchievedGoals):\n def __init__(self, name): self.name = name"
    )
    (tmp_path / "my_strategy.py").write_text(code)
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert make_trainer(algo="s+,my_strategy:Mine", strategy_kwargs={"name": "mine"}).envs.roles[1:] == ("s+", "mine")
    assert make_trainer(algo=["g", UniformStates()]).envs.roles[1:] == ("g", "uniform")


@pytest.mark.parametrize(
    ("env_id", "module"),
    [("LunarLander-v3", "Box2D"), ("dm_control/cartpole-balance-v0", "dm_control"), ("CartPole-v1", "gymnasium")],
)
def test_uniform_runs_without_goals_on_other_simulators(env_id, module):
    pytest.importorskip(module)
    flags = {"num_envs": 3, "num_steps": 20, "env_kwargs": {"max_episode_steps": 15}, "eval_fraction": 0}
    assert 240 <= train(env_id=env_id, algo="uniform", total_timesteps=400, **flags)["global_step"] <= 440


def test_a_budget_below_one_epoch_shortens_the_epoch():
    assert train(env_id="CartPole-v1", num_steps=512, total_timesteps=200, algo="none")["global_step"] == 198


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--algo gs", "unknown algo 'gs'"),
        ("--algo json:loads", "no subclass"),
        ("--num-envs 3", "too few"),
        ("--gamma 1.5", "--gamma"),
        ("--num-envs 1000000 --num-steps 1000000 --total-timesteps 1000000000000", "GB"),
        ("--env-kwargs [1]", "JSON object"),
        ("--env-id SparseReacher-exp3", "SparseReacher-exp3"),
        ("--env-id CartPole-v1 --algo her", "GoalEnv"),
        ("--num-steps 32 --restart-each-epoch", "shorter than an episode"),
        ("--sequence-length 5", "no effect"),
        ("--algo none --repeats 2", "no effect"),
        ("--algo backward", "--demos"),
    ],
)
def test_bad_flags_get_one_line(flags, message, capsys):
    with pytest.raises(SystemExit) as stop:
        ppo.main([*flags.split(), "--quiet"])
    lines = capsys.readouterr().err.strip().splitlines()
    assert stop.value.code and len(lines) == 1 and message in lines[0]
