"""Saves and restores an agent's training state. Hyperparameters always come from the config.

The files refer to no class or function of `tunecli.rl`, so names in this package can change
without breaking old checkpoints. The file names and the array names in replay.npz cannot.
"""

import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stable_baselines3.common import buffers
from stable_baselines3.common.save_util import load_from_zip_file, recursive_getattr

from tunecli.model.errors import TuneError
from tunecli.model.seeds import derive
from tunecli.rl import sb3_internals
from tunecli.rl.agent import Agent

MODEL_FILE = "model.zip"
NORMALIZER_FILE = "vecnormalize.pkl"
#: The used part of a standard replay buffer, which can be loaded into a buffer of another shape.
_TRANSITIONS_FILE = "replay.npz"
#: Any other replay buffer, pickled.
_PICKLED_BUFFER_FILE = "replay_buffer.pkl"
_STANDARD_BUFFER_TYPES = (buffers.ReplayBuffer, buffers.DictReplayBuffer, buffers.NStepReplayBuffer)
_BUFFER_FIELDS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")


def write_model(agent: Agent, directory: Path) -> Path:
    """Write the model of `agent` to `directory`, and return the path of model.zip.

    SB3 can load the files without tunecli.
    """
    model_path = directory / MODEL_FILE
    # `exploration_schedule` is a closure over `agent`, which would be pickled with it. SB3 creates
    # that schedule again when it loads the model.
    agent.model.save(model_path, exclude=["exploration_schedule"])
    normalizer = agent.model.get_vec_normalize_env()
    if normalizer is not None:
        normalizer.save(directory / NORMALIZER_FILE)
    return model_path


def write_checkpoint(agent: Agent, directory: Path) -> None:
    """Write the model and the replay buffer of `agent` to `directory`."""
    write_model(agent, directory)
    buffer = getattr(agent.model, "replay_buffer", None)
    if _is_standard_buffer(buffer):
        np.savez(directory / _TRANSITIONS_FILE, **_extract_transitions(buffer))
    elif buffer is not None:
        agent.model.save_replay_buffer(directory / _PICKLED_BUFFER_FILE)


def read_checkpoint(agent: Agent, directory: Path) -> None:
    """Restore `agent` from the checkpoint in `directory`. Unfinished episodes restart.

    Raises:
        TuneError: If the checkpoint's networks or observation filter differ from those of `agent`.
    """
    model = agent.model
    normalizer = model.get_vec_normalize_env()
    normalizer_path = directory / NORMALIZER_FILE
    if (normalizer is not None) != normalizer_path.exists():
        raise TuneError(
            f"checkpoint {directory} was saved with a different observation_filter than this "
            "trial's"
        )
    attributes, state_dicts, tensors = load_from_zip_file(
        directory / MODEL_FILE, device=model.device
    )
    try:
        _load_networks(model, state_dicts, tensors)
    except (RuntimeError, ValueError, KeyError) as error:
        raise TuneError(
            f"checkpoint {directory} was saved with a different algorithm, network or environment "
            f"than this trial's: {error}"
        ) from None
    sb3_internals.restore_progress_counters(model, attributes)
    if normalizer is not None:
        normalizer.obs_rms = pickle.loads(normalizer_path.read_bytes()).obs_rms
    if (directory / _TRANSITIONS_FILE).exists():
        with np.load(directory / _TRANSITIONS_FILE) as transitions:
            _fill_buffer(model.replay_buffer, dict(transitions))
    elif (directory / _PICKLED_BUFFER_FILE).exists():
        model.load_replay_buffer(directory / _PICKLED_BUFFER_FILE)
    # With the initial seed, every restore would repeat the random numbers of the trial's start.
    model.set_random_seed(derive(agent.seed, "restore", model.num_timesteps) % 2**31)
    sb3_internals.request_env_reset(model)
    agent.apply_schedules()


def _load_networks(model: Any, state_dicts: dict[str, Any], tensors: dict[str, Any]) -> None:
    for name, current_state in model.get_parameters().items():
        target = recursive_getattr(model, name)
        if not isinstance(target, torch.optim.Optimizer):
            target.load_state_dict(state_dicts[name])
        elif name in state_dicts:
            # The moments come from the checkpoint, and the hyperparameters from the config.
            param_groups = current_state["param_groups"]
            target.load_state_dict({**state_dicts[name], "param_groups": param_groups})
    if getattr(model, "log_ent_coef", None) is not None and "log_ent_coef" in tensors:
        model.log_ent_coef.data = tensors["log_ent_coef"].data


def _is_standard_buffer(buffer: Any) -> bool:
    return type(buffer) in _STANDARD_BUFFER_TYPES and not buffer.optimize_memory_usage


def _iterate_buffer_arrays(buffer: Any) -> Iterator[tuple[str, Any]]:
    """Yield each array of `buffer` with its name. Dict observations have an array for each key."""
    for field in _BUFFER_FIELDS:
        value = getattr(buffer, field)
        if isinstance(value, dict):
            for key, array in value.items():
                yield f"{field}.{key}", array
        else:
            yield field, value


def _extract_transitions(buffer: Any) -> dict[str, Any]:
    """Return the used rows of `buffer`, oldest first, as arrays of shape (time, env, ...)."""
    # Negative indices select the oldest rows, at the end of a circular buffer that has wrapped.
    indices = np.arange(buffer.pos - buffer.size(), buffer.pos)
    transitions = {name: array[indices] for name, array in _iterate_buffer_arrays(buffer)}
    _truncate_unfinished_episodes(transitions)
    return transitions


def _fill_buffer(buffer: Any, transitions: dict[str, Any]) -> None:
    """Copy `transitions` to `buffer`, whose capacity and environment count may be different."""
    transition_count = transitions["dones"].size
    rows_per_env = transition_count // buffer.n_envs
    for name, array in transitions.items():
        item_shape = array.shape[2:]
        concatenated = array.swapaxes(0, 1).reshape(transition_count, *item_shape)
        evenly_divisible = concatenated[: rows_per_env * buffer.n_envs]
        by_env = evenly_divisible.reshape(buffer.n_envs, rows_per_env, *item_shape)
        transitions[name] = by_env.swapaxes(0, 1)[-buffer.buffer_size :]
    _truncate_unfinished_episodes(transitions)
    row_count = min(rows_per_env, buffer.buffer_size)
    for name, array in _iterate_buffer_arrays(buffer):
        array[:row_count] = transitions[name]
    buffer.pos = row_count % buffer.buffer_size
    buffer.full = row_count == buffer.buffer_size


def _truncate_unfinished_episodes(transitions: dict[str, Any]) -> None:
    """Mark unfinished episodes as timed out, so that no n-step return includes the next episode."""
    is_unfinished = 1 - transitions["dones"][-1:]
    transitions["timeouts"][-1:] = np.maximum(transitions["timeouts"][-1:], is_unfinished)
    transitions["dones"][-1:] = 1
