"""A sweep of short two-policy PPO trials, 2 at a time: tunecli, and Ray Tune with RLlib.

Usage: python benchmarks/rl_multi_agent.py [TRIALS]. Needs the rllib extra. Exits 1 unless tunecli
is at least twice as fast.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from harness import TUNECLI, compile_bytecode, isolate_network, time_command

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
BATCH_SIZE = 480
ITERATIONS = 4
TARGET_SPEEDUP = 2
COMMANDS = {
    "tunecli": [*TUNECLI, "run", "spec.json", "-q", "-j2", "--local-dir", "out"],
    "Ray Tune": [sys.executable, "with_rllib.py", "spec.json"],
}


def build_spec(trial_count):
    learning_rates = [1e-3 * 1.5**power for power in range(trial_count)]
    return {
        "run": "PPO",
        "env": "game.py:Doors",
        "config": {
            "lr": {"grid_search": learning_rates},
            "train_batch_size": BATCH_SIZE,
            "minibatch_size": 240,
            "num_epochs": 4,
            "num_envs_per_env_runner": 8,
            "model_config": {"fcnet_hiddens": [16]},
        },
        "stop": {"training_iteration": ITERATIONS},
    }


def time_sweep(command, trial_count):
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        shutil.copy(REPOSITORY_ROOT / "experiments/rl/doors/game.py", directory)
        shutil.copy(REPOSITORY_ROOT / "benchmarks/peers/with_rllib.py", directory)
        (directory / "spec.json").write_text(json.dumps(build_spec(trial_count)))
        isolated_command, env = isolate_network(command, directory)
        elapsed_s = time_command(isolated_command, directory, env | {"PYTHONPATH": name})
        logs = [path.read_text().splitlines() for path in directory.glob("out/*/*/result.json")]
    steps = sum(json.loads(lines[-1])["num_env_steps_sampled_lifetime"] for lines in logs)
    assert steps == trial_count * ITERATIONS * BATCH_SIZE, f"{command} sampled {steps} steps"
    return elapsed_s


def main(trial_count=8):
    compile_bytecode()
    timings = {name: time_sweep(command, trial_count) for name, command in COMMANDS.items()}
    print(f"{trial_count} trials of {ITERATIONS * BATCH_SIZE} steps, 2 at a time")
    for name, elapsed_s in timings.items():
        print(f"{name:10}{elapsed_s:6.1f} s")
    speedup = timings["Ray Tune"] / timings["tunecli"]
    print(f"speed-up  {speedup:6.1f} (at least {TARGET_SPEEDUP})")
    return speedup < TARGET_SPEEDUP


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
