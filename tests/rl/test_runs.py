import json
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.cluster.offline import make_offline_environment
from tests.support.project import REPOSITORY_ROOT
from tunecli.registry import SB3_ALGORITHMS

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("stable_baselines3"), reason="needs the rl extra"),
]

EXAMPLES = REPOSITORY_ROOT / "experiments/rl"


def test_every_algorithm_learns_in_its_example(project):
    specs = [EXAMPLES / f"{name.lower()}.yaml" for name in SB3_ALGORITHMS]
    experiments = project.run_cli_json("run", *specs, "--set", "seed=1")["experiments"]
    rewards = [experiment["best"]["value"] for experiment in experiments]
    assert min(rewards[:3]) >= 150 and min(rewards[3:]) >= -350
    assert list(Path(experiments[0]["best"]["path"]).glob("*/model.zip"))


def test_rllib_spec_reaches_target_reward(project, test_data):
    spec = test_data / "specs/maxpumperla__learning_ray__cartpole.yml"
    overrides = ["--set", "seed=1", "--set", "config.model.vf_share_layers=false"]
    run = project.run_cli("run", spec, *overrides)
    assert run.stderr.count("not applied: framework") == 1
    ((*_, last),) = project.read_results("*")
    assert last["episode_reward_mean"] >= 150 and last["timesteps_total"] <= 100_000


def test_pbt_and_reused_workers_apply_each_trials_learning_rate(project):
    common = """
          run: PPO
          env: CartPole-v1
          stop: {env_runners/num_env_steps_sampled_lifetime: 768}
          config: {lr: {grid_search: [1e-6, 1e-2]}, train_batch_size: 128, num_sgd_iter: 2}
          seed: 1
    """.strip()
    project.write(
        "spec.yaml",
        f"""
        pbt:
          {common}
          metric: info/learner/default_policy/cur_lr
          mode: max
          scheduler:
            type: pbt
            time_attr: training_iteration
            perturbation_interval: 2
            synch: true
            hyperparam_mutations: {{lr: {{loguniform: [1e-3, 1e-1]}}}}
        reused:
          {common}
          reuse_actors: true
          max_concurrent_trials: 1
        """,
    )
    project.run_cli("run", "spec.yaml")
    for rows in project.read_results("pbt") + project.read_results("reused"):
        assert rows[0]["timesteps_total"] == 128 and rows[-1]["timesteps_total"] == 768
        for row in rows:
            assert row["info"]["learner"]["default_policy"]["cur_lr"] == row["config"]["lr"]
    assert project.read_results("pbt")[0][-1]["config"]["lr"] >= 1e-3


def test_run_rejects_unsupported_key_before_writing(project):
    project.write(
        "spec.yaml", "{run: PPO, env: CartPole-v1, config: {kl_coeff: {grid_search: [0, 1]}}}"
    )
    run = project.run_cli("run", "spec.yaml", "--set", "rl_backend=sb3", status=2)
    assert "'kl_coeff'" in run.stderr
    assert not (project.path / "tune_results").exists()


@pytest.mark.skipif(not find_spec("ray"), reason="needs the rllib extra")
def test_multi_agent_pbt_restores_trials_with_their_own_learning_rates(project):
    project.write(
        "spec.yaml",
        f"""
        run: PPO
        env: {EXAMPLES}/doors/game.py:Doors
        config:
          lr: {{grid_search: [1e-6, 1e-2]}}
          train_batch_size: 48
          minibatch_size: 48
          num_epochs: 1
          model_config: {{fcnet_hiddens: [8]}}
        stop: {{env_runners/num_env_steps_sampled_lifetime: 192}}
        metric: learners/row/default_optimizer_learning_rate
        mode: max
        seed: 1
        scheduler:
          type: pbt
          time_attr: training_iteration
          perturbation_interval: 2
          synch: true
          hyperparam_mutations: {{lr: {{loguniform: [1e-3, 1e-1]}}}}
        """,
    )
    project.run_cli("run", "spec.yaml", env=make_offline_environment(project.path))
    for rows in project.read_results():
        assert [row["timesteps_total"] for row in rows] == [48, 96, 144, 192]
        for row in rows:
            rate = row["learners"]["column"]["default_optimizer_learning_rate"]
            assert rate == pytest.approx(row["config"]["lr"])
            assert row["policy_reward_mean"].keys() == {"row", "column"}
    assert project.read_results()[0][-1]["config"]["lr"] >= 1e-3
    assert not (project.path / "ray_results").exists()
    assert project.list_processes() == []


def test_analyze_hides_inert_key_and_released_run_resumes_with_sb3(project):
    project.write(
        "spec.yaml",
        """
        run: DQN
        env: CartPole-v1
        config: {framework: {grid_search: [tf, torch]}, timesteps_per_iteration: 40}
        stop: {training_iteration: 1}
        checkpoint_at_end: true
        trial_dirname_creator: "{id}"
        metric: env_runners/num_episodes
        mode: max
        """,
    )
    project.run_cli("run", "spec.yaml")
    assert "framework" not in project.run_cli("analyze", "tune_results/spec").stdout

    manifest_path = project.path / "tune_results/spec/experiment.json"
    manifest = json.loads(manifest_path.read_text())
    assert manifest.pop("rl_backends") == {"DQN": "sb3"}
    manifest_path.write_text(json.dumps(manifest))
    project.run_cli("resume", "tune_results/spec", "--set", "stop.training_iteration=2")
    assert [rows[-1]["timesteps_total"] for rows in project.read_results()] == [80, 80]
    assert json.loads(manifest_path.read_text())["rl_backends"] == {"DQN": "sb3-0.1.0"}


def test_algorithm_fails_on_gpu_that_torch_cannot_use(project):
    spec = "run: PPO\nenv: CartPole-v1\nstop: {training_iteration: 1}\n"
    project.write("spec.yaml", spec + "resources_per_trial: {gpu: 1}")
    output = project.run_cli("run", "spec.yaml", env={"CUDA_VISIBLE_DEVICES": "63"}, status=1)
    assert "CUDA_VISIBLE_DEVICES='63'" in output.stderr
