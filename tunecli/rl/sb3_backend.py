"""The Stable-Baselines3 back end."""

from pathlib import Path
from typing import Any

from tunecli.rl import checkpoints
from tunecli.rl.agent import Agent
from tunecli.rl.algorithm_config import AlgorithmConfig
from tunecli.rl.backends import IterationOutcome
from tunecli.rl.sb3_support import translate_supported_config
from tunecli.trainable.context import TrialContext

#: The names under `learners/` of the statistics that RLlib 2.61 has renamed.
_NEWER_STATISTIC_NAMES = {
    "cur_lr": "default_optimizer_learning_rate",
    "kl": "mean_kl_loss",
    "entropy_coeff": "curr_entropy_coeff",
}


class SB3Backend:
    """Implements `Backend` for `algorithm`, with a trial's `config` and `context`."""

    def __init__(self, algorithm: str, config: dict[str, Any], context: TrialContext) -> None:
        self._algorithm = algorithm
        self._context = context
        self._agent = Agent(
            algorithm,
            self._translate_config(config),
            context.spec_dir,
            trial_seed=context.get_seed(),
            use_gpu=bool(context.get_trial_resources().get("gpu")),
        )

    @property
    def model(self) -> Any:
        return self._agent.model

    @property
    def timesteps(self) -> int:
        return int(self.model.num_timesteps)

    @property
    def episode_window(self) -> int:
        return self._agent.config.episode_window

    def train_iteration(self, iteration: int) -> IterationOutcome:
        agent = self._agent
        episodes = agent.train_iteration()
        metrics = self._collect_metrics()
        evaluation = agent.config.evaluation
        evaluation_episodes = None
        if evaluation and iteration % evaluation.interval == 0:
            evaluation_episodes = agent.evaluate_policy(evaluation)
        return IterationOutcome(episodes, evaluation_episodes, metrics)

    def write_checkpoint(self, directory: Path) -> None:
        checkpoints.write_checkpoint(self._agent, directory)

    def read_checkpoint(self, directory: Path) -> None:
        checkpoints.read_checkpoint(self._agent, directory)

    def export_model(self, directory: Path) -> Path:
        return checkpoints.write_model(self._agent, directory)

    def update_config(self, config: dict[str, Any]) -> bool:
        return self._agent.update_config(self._translate_config(config))

    def close(self) -> None:
        self._agent.close()

    def _translate_config(self, config: dict[str, Any]) -> AlgorithmConfig:
        context = self._context
        return translate_supported_config(
            self._algorithm, config, context.stop, context.spec_dir, context.rl_backend
        )

    def _collect_metrics(self) -> dict[str, Any]:
        model = self.model
        statistics = self._agent.get_learner_statistics()
        renamed = {
            _NEWER_STATISTIC_NAMES.get(name, name): value for name, value in statistics.items()
        }
        if hasattr(model, "rollout_buffer"):  # One update is one pass over the rollout.
            steps_per_update = model.n_steps * model.n_envs
        else:
            steps_per_update = model.batch_size
        trained_steps = int(statistics.get("n_updates", 0)) * steps_per_update
        return {
            "info": {"learner": {"default_policy": statistics}},
            "learners": {
                "default_policy": renamed,
                "__all_modules__": {"num_env_steps_trained_lifetime": trained_steps},
            },
        }
