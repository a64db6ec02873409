"""The built-in RL trainables."""

import json
import os
from pathlib import Path
from typing import Any, ClassVar

import msgspec

from tunecli.model.errors import TuneError
from tunecli.model.keys import merge_dicts
from tunecli.model.plan import TrialSettings
from tunecli.rl.backends import Backend, check_checkpoint_backend
from tunecli.rl.episodes import Episode, summarize_episodes
from tunecli.rl.sb3_backend import SB3Backend
from tunecli.rl.spec_review import ReviewOutcome, review_spec
from tunecli.trainable.base import SpecReview, Trainable

_HISTORY_FILE = "history.json"


class _EpisodeHistory(msgspec.Struct):
    """Holds the episode data that spans iterations. Checkpoints store it in `_HISTORY_FILE`."""

    episodes_total: int = 0
    recent_episodes: list[Episode] = msgspec.field(name="recent", default_factory=list)


def _require_gpu(algorithm: str) -> None:
    """Both libraries would otherwise train on the CPU, while the trial holds a GPU."""
    import torch

    if not torch.cuda.is_available():
        raise TuneError(
            f"{algorithm} was given a GPU, but torch {torch.__version__} cannot use one "
            f"(CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES', '')!r}). Install a "
            "build of torch that matches the driver, or remove 'gpu' from resources_per_trial"
        )


class Algorithm(Trainable):
    """Trains an algorithm of SB3 or RLlib, with RLlib's config keys and result keys."""

    #: The name of the algorithm in those libraries.
    algorithm: ClassVar[str]
    _can_keep_process = False  # A checkpoint does not hold the state of the environments.

    @classmethod
    def review_rl_spec(cls, review: SpecReview) -> ReviewOutcome:
        """Validate the configs in `review` before any trial starts, and select the back end."""
        return review_spec(cls.algorithm, review)

    @property
    def model(self) -> Any:
        """The Stable-Baselines3 model or the RLlib `Algorithm`."""
        return self._backend.model

    def setup(self, config: dict[str, Any]) -> None:
        """Create the environments and the model that `config` specifies."""
        context = self.context
        self._setup_context = context
        if context.get_trial_resources().get("gpu"):
            _require_gpu(self.algorithm)
        backend_name = context.rl_backend
        if backend_name == "auto":  # No runner has reviewed the spec.
            settings = TrialSettings(run=self.algorithm, stop=context.stop)
            review = SpecReview([config], [], settings, context.spec_dir)
            backend_name = self.review_rl_spec(review).backend
        self._uses_rllib = backend_name == "rllib"
        self._backend: Backend
        if self._uses_rllib:
            from tunecli.rl.rllib.backend import RLlibBackend

            self._backend = RLlibBackend(self.algorithm, config, context)
        else:
            self._backend = SB3Backend(self.algorithm, config, context)
        self._history = _EpisodeHistory()

    def step(self) -> dict[str, Any]:
        """Train for one iteration, evaluate if that is due, and return the result."""
        backend = self._backend
        history = self._history
        initial_timesteps = backend.timesteps
        outcome = backend.train_iteration(self.iteration + 1)
        new_episodes = outcome.episodes
        history.episodes_total += len(new_episodes)
        window = max(backend.episode_window, len(new_episodes))
        history.recent_episodes = (history.recent_episodes + new_episodes)[-window:]
        timesteps = backend.timesteps
        result = {
            **summarize_episodes(history.recent_episodes, len(new_episodes)),
            "episodes_total": history.episodes_total,
            "timesteps_this_iter": timesteps - initial_timesteps,
            "timesteps_total": timesteps,
            "num_env_steps_sampled": timesteps,
            "num_env_steps_sampled_lifetime": timesteps,
        }
        result["env_runners"].update(
            num_env_steps_sampled=timesteps - initial_timesteps,
            num_env_steps_sampled_lifetime=timesteps,
            num_episodes_lifetime=history.episodes_total,
        )
        episodes = outcome.evaluation_episodes
        if episodes is not None:
            result["evaluation"] = summarize_episodes(episodes, len(episodes))
        return merge_dicts(outcome.metrics, result)

    def save_checkpoint(self, checkpoint_dir: str) -> str:
        """Write the training state and the episode history to `checkpoint_dir`, and return it."""
        directory = Path(checkpoint_dir)
        self._backend.write_checkpoint(directory)
        # Unlike msgspec's encoder, `json` preserves NaN and infinity.
        (directory / _HISTORY_FILE).write_text(json.dumps(msgspec.to_builtins(self._history)))
        return checkpoint_dir

    def load_checkpoint(self, checkpoint: Any) -> None:
        """Restore the training state from the directory `checkpoint`. The config is unchanged."""
        directory = Path(checkpoint)
        check_checkpoint_backend(directory, self._uses_rllib)
        self._backend.read_checkpoint(directory)
        history_fields = json.loads((directory / _HISTORY_FILE).read_text())
        self._history = msgspec.convert(history_fields, _EpisodeHistory)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Apply `new_config` in place, or return False if a new model is needed."""
        if self.context != self._setup_context:
            return False  # With `reuse_actors`, another trial must not inherit the trained model.
        return self._backend.update_config(new_config)

    def cleanup(self) -> None:
        """Close the environments."""
        self._backend.close()

    def _export_model(self, export_formats: list[str], export_dir: str) -> dict[str, str]:
        paths = {}
        if "model" in export_formats:
            paths["model"] = str(self._backend.export_model(Path(export_dir)))
        if "checkpoint" in export_formats:
            directory = Path(export_dir, "checkpoint")
            directory.mkdir(parents=True, exist_ok=True)
            paths["checkpoint"] = self.save_checkpoint(str(directory))
        return paths


class PPO(Algorithm):
    """Trains with proximal policy optimisation."""

    algorithm = "PPO"


class A2C(Algorithm):
    """Trains with advantage actor-critic."""

    algorithm = "A2C"


class DQN(Algorithm):
    """Trains a deep Q-network."""

    algorithm = "DQN"


class SAC(Algorithm):
    """Trains with soft actor-critic."""

    algorithm = "SAC"


class TD3(Algorithm):
    """Trains with twin delayed DDPG."""

    algorithm = "TD3"


class DDPG(Algorithm):
    """Trains with deep deterministic policy gradients."""

    algorithm = "DDPG"


class APPO(Algorithm):
    """Trains with asynchronous PPO."""

    algorithm = "APPO"


class IMPALA(Algorithm):
    """Trains with IMPALA's V-trace actor-critic."""

    algorithm = "IMPALA"


class TQC(Algorithm):
    """Trains with truncated quantile critics."""

    algorithm = "TQC"


class DreamerV3(Algorithm):
    """Trains with DreamerV3's world model."""

    algorithm = "DreamerV3"


class BC(Algorithm):
    """Trains with behaviour cloning, from recorded data."""

    algorithm = "BC"


class MARWIL(Algorithm):
    """Trains with advantage-weighted imitation, from recorded data."""

    algorithm = "MARWIL"


class CQL(Algorithm):
    """Trains with conservative Q-learning, from recorded data."""

    algorithm = "CQL"


class IQL(Algorithm):
    """Trains with implicit Q-learning, from recorded data."""

    algorithm = "IQL"
