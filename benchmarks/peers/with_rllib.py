"""Ray Tune with RLlib: SPEC_FILE, the JSON spec that rl_multi_agent.py gives to tunecli."""

import json
import os
import sys

import ray
from game import Doors
from ray import tune
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module import FlattenObservations
from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv

with open(sys.argv[1]) as file:
    spec = json.load(file)
options = spec["config"]

ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
tune.register_env("doors", lambda _: ParallelPettingZooEnv(Doors()))
config = (
    PPOConfig()
    .environment("doors")
    .env_runners(
        num_env_runners=0,  # One CPU for each trial, as in tunecli.
        num_envs_per_env_runner=options["num_envs_per_env_runner"],
        env_to_module_connector=lambda *_: FlattenObservations(multi_agent=True),
    )
    .multi_agent(policies={"row", "column"}, policy_mapping_fn=lambda agent, *_, **__: agent)
    .rl_module(model_config=options["model_config"])
    .training(
        lr=tune.grid_search(options["lr"]["grid_search"]),
        train_batch_size_per_learner=options["train_batch_size"],
        minibatch_size=options["minibatch_size"],
        num_epochs=options["num_epochs"],
    )
)
grid = tune.Tuner(
    "PPO",
    param_space=config,
    run_config=tune.RunConfig(
        storage_path=os.path.abspath("out"),
        stop=spec["stop"],
        verbose=0,
        checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
    ),
).fit()
assert grid.num_errors == 0
