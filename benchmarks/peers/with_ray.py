"""Ray Tune: WORKLOAD TRIALS RESULTS [reuse]."""

import os
import sys

import ray
from ray import tune

workload = sys.argv[1]
trials = int(sys.argv[2])
results = int(sys.argv[3])


def run_trial(config):
    for result in __import__(workload).train(config):
        tune.report(result)


ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
grid = tune.Tuner(
    run_trial,
    param_space={"x": tune.uniform(0, 1), "results": results},
    tune_config=tune.TuneConfig(num_samples=trials, reuse_actors="reuse" in sys.argv),
    run_config=tune.RunConfig(storage_path=os.path.abspath("results"), verbose=0),
).fit()
assert grid.num_terminated == trials
