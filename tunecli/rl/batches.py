"""Computes how many steps are sampled between updates, and warns if some would be discarded."""

from math import ceil
from typing import Any

from tunecli.rl.config import ConfigReader

_DEFAULT_PPO_BATCH_SIZE = 2048
_DEFAULT_PPO_MINIBATCH_SIZE = 64
_DEFAULT_A2C_ROLLOUT_LENGTH = 5
_DEFAULT_DQN_TRAIN_FREQUENCY = 4
_DEFAULT_MIN_STEPS_PER_ITERATION = 1000


def configure_rollout(reader: ConfigReader, arguments: dict[str, Any], env_count: int) -> list[str]:
    """Set `n_steps` in `arguments` for PPO or A2C from `reader`, and return warnings.

    SB3's `n_steps` is per environment, but RLlib's `train_batch_size` covers all `env_count`.
    """
    reader.reject_combination("n_steps", "train_batch_size")
    requested_size = reader.consume_value("train_batch_size")
    fragment_length = reader.peek_value("rollout_fragment_length")
    if fragment_length == "auto":
        reader.consume_value("rollout_fragment_length")
        fragment_length = None
    if requested_size:
        arguments["n_steps"] = ceil(requested_size / env_count)
    elif reader.algorithm == "PPO":
        arguments.setdefault("n_steps", ceil(_DEFAULT_PPO_BATCH_SIZE / env_count))
    elif "n_steps" not in arguments:
        arguments["n_steps"] = _DEFAULT_A2C_ROLLOUT_LENGTH
        if fragment_length:
            arguments["n_steps"] = reader.consume_value("rollout_fragment_length")

    batch_size = arguments["n_steps"] * env_count
    warnings = []
    if requested_size and requested_size != batch_size:
        warnings.append(
            f"{reader.get_user_key('train_batch_size')} {requested_size} is not a multiple of the "
            f"{env_count} environments, which would discard {batch_size - requested_size} sampled "
            f"steps; the batch size is {batch_size} instead"
        )
    if fragment_length:
        fragment_steps = fragment_length * env_count
        excess_steps = -batch_size % fragment_steps
        if excess_steps and (requested_size or fragment_steps > batch_size):
            warnings.append(
                f"{reader.get_user_key('rollout_fragment_length')} {fragment_length} in "
                f"{env_count} environment(s) would discard {excess_steps} sampled steps for each "
                f"batch of {batch_size}; each environment runs {arguments['n_steps']} steps instead"
            )
    if reader.algorithm == "PPO":
        warnings += _check_minibatch_size(reader, arguments, batch_size, bool(requested_size))
    return warnings


def configure_replay(reader: ConfigReader, arguments: dict[str, Any], env_count: int) -> list[str]:
    """Set `train_freq` and `gradient_steps` in `arguments` from `reader`, and return warnings.

    This is for off-policy algorithms. `env_count` is the number of training environments.
    """
    if arguments.get("train_freq") == "auto":
        arguments["train_freq"] = (arguments.get("n_steps", 1), "step")
    elif "train_freq" not in arguments:
        default_frequency = _DEFAULT_DQN_TRAIN_FREQUENCY if reader.algorithm == "DQN" else 1
        arguments["train_freq"] = (default_frequency, "step")
    frequency, unit = arguments["train_freq"]
    reader.reject_combination("training_intensity", "gradient_steps")
    steps_between_updates = 0  # Unknown if the unit is episodes.
    if unit == "step":
        training_intensity = reader.consume_value("training_intensity")
        if training_intensity:
            update_count = training_intensity * frequency * env_count / arguments["batch_size"]
            arguments["gradient_steps"] = max(1, round(update_count))
            # Less than one update for each rollout is achieved with a longer rollout.
            frequency *= max(1, round(1 / update_count))
            arguments["train_freq"] = (frequency, unit)
        steps_between_updates = frequency * env_count

    buffer_size = arguments["buffer_size"]
    required_size = arguments["learning_starts"]
    limiting_setting = "learning_starts"
    if steps_between_updates > required_size:
        required_size = steps_between_updates
        limiting_setting = "train_freq"
    if required_size <= buffer_size:
        return []
    return [
        f"{reader.get_user_key('buffer_size')} {buffer_size} is less than the {required_size} "
        f"steps sampled before an update ({reader.get_user_key(limiting_setting)}), so "
        f"{required_size - buffer_size} sampled steps are discarded"
    ]


def compute_steps_per_iteration(
    reader: ConfigReader, arguments: dict[str, Any], env_count: int
) -> int:
    """Return the minimum steps per iteration in `reader`, rounded up to complete rollouts.

    An iteration then never ends between a rollout and its update. `arguments` must have been
    configured for `env_count` environments by `configure_rollout` or `configure_replay`.
    """
    frequency, unit = arguments.get("train_freq") or (arguments["n_steps"], "step")
    steps_per_rollout = 1
    if unit == "step":
        steps_per_rollout = frequency * env_count
    default_min_steps = 0 if reader.algorithm == "PPO" else _DEFAULT_MIN_STEPS_PER_ITERATION
    min_steps = reader.consume_value("min_sample_timesteps_per_iteration", default_min_steps)
    rollout_count = max(1, ceil(min_steps / steps_per_rollout))
    return int(rollout_count * steps_per_rollout)


def _check_minibatch_size(
    reader: ConfigReader, arguments: dict[str, Any], batch_size: int, is_batch_size_explicit: bool
) -> list[str]:
    """Return a warning if sizes that the user set do not divide PPO's batch evenly."""
    key = reader.get_user_key("batch_size")
    is_explicit = "batch_size" in arguments
    minibatch_size = arguments.get("batch_size", _DEFAULT_PPO_MINIBATCH_SIZE)
    if minibatch_size > batch_size and is_explicit:
        return [
            f"{key} {minibatch_size} exceeds the batch size of {batch_size} steps, so each "
            "minibatch is the entire batch"
        ]
    remainder = batch_size % minibatch_size
    if minibatch_size < batch_size and remainder and (is_explicit or is_batch_size_explicit):
        return [
            f"{key} {minibatch_size} does not divide the batch size of {batch_size} steps, so the "
            f"last minibatch has only {remainder} steps and a noisier gradient"
        ]
    return []
