"""Saves and restores an RLlib algorithm's training state. Hyperparameters come from the config.

RLlib's own checkpoints would restore the saved config and learning rates, which defeats PBT, and
they omit the replay buffer, SAC's temperature and PPO's KL coefficient.
"""

import pickle
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from ray.rllib.utils.from_config import from_config
from ray.rllib.utils.replay_buffers import ReplayBuffer

from tunecli.model.errors import TuneError
from tunecli.rl.backends import RLLIB_STATE_FILE
from tunecli.rl.rllib import internals

#: `RLModule.from_checkpoint` loads each policy's subdirectory without tunecli.
MODULES_DIRECTORY = "rl_module"
#: With the old API stack, the network's `state_dict`.
WEIGHTS_FILE = "model.pt"
#: The pickled state of the env-to-module connectors, such as the observation filter.
CONNECTOR_FILE = "env_to_module.pkl"


def write_model(algorithm: Any, directory: Path) -> Path:
    """Write the policies of `algorithm` into `directory`, and return their path."""
    if algorithm.learner_group is None:
        torch.save(algorithm.get_policy().model.state_dict(), directory / WEIGHTS_FILE)
        return directory / WEIGHTS_FILE
    path = directory.absolute() / MODULES_DIRECTORY
    internals.get_learner(algorithm).module.save_to_path(path)
    if algorithm.env_runner and internals.has_env_connector(algorithm.config):
        connector = internals.get_env_connector(algorithm.env_runner)
        (directory / CONNECTOR_FILE).write_bytes(cloudpickle.dumps(connector.get_state()))
    return path


def write_checkpoint(algorithm: Any, timesteps: int, directory: Path) -> None:
    """Write the state of `algorithm`, which has trained for `timesteps`, to `directory`."""
    state = {
        "timesteps": timesteps,
        "counters": internals.get_counters(algorithm),
        "policies": _get_policy_state(algorithm),
        "metrics": algorithm.metrics.get_state(),
    }
    buffer = _get_replay_buffer(algorithm)
    if buffer is not None:
        state["replay_buffer"] = buffer.get_state()
        state["replay_buffer_config"] = algorithm.config.replay_buffer_config
    with open(directory / RLLIB_STATE_FILE, "wb") as file:
        cloudpickle.dump(state, file)
    write_model(algorithm, directory)


def read_checkpoint(algorithm: Any, directory: Path) -> int:
    """Restore the untrained `algorithm` from `directory`, and return the saved timestep count.

    Raises:
        TuneError: If the checkpoint's policies or networks differ from those of `algorithm`.
    """
    with open(directory / RLLIB_STATE_FILE, "rb") as file:
        state = pickle.load(file)
    optimizers = internals.list_optimizers(algorithm)
    configured_groups = [
        [dict(group) for group in optimizer.param_groups] for optimizer in optimizers
    ]
    try:
        _set_policy_state(algorithm, state["policies"])
    except (RuntimeError, ValueError, KeyError) as error:
        raise TuneError(
            f"checkpoint {directory} was saved with a different algorithm, network or environment "
            f"than this trial's: {error}"
        ) from None
    for optimizer, groups in zip(optimizers, configured_groups, strict=True):
        for group, configured_group in zip(optimizer.param_groups, groups, strict=True):
            if internals.has_rate_schedule(algorithm, optimizer):
                configured_group["lr"] = float(group["lr"])  # RLlib sets it after each update.
            group.update(configured_group)
    internals.set_counters(algorithm, state["counters"])
    algorithm.metrics.set_state(state["metrics"])
    if "replay_buffer" in state:
        _restore_replay_buffer(algorithm, state["replay_buffer"], state["replay_buffer_config"])
    return int(state["timesteps"])


def _get_replay_buffer(algorithm: Any) -> Any:
    if algorithm.config.is_offline:
        return None
    return getattr(algorithm, "replay_buffer", algorithm.local_replay_buffer)  # DreamerV3's own.


def _restore_replay_buffer(algorithm: Any, state: Any, saved_config: dict[str, Any]) -> None:
    buffer = _get_replay_buffer(algorithm)
    config = algorithm.config.replay_buffer_config
    has_same_layout = all(
        saved_config.get(key) == config.get(key) for key in ("type", "capacity", "alpha")
    )
    if has_same_layout or algorithm.learner_group is None:
        buffer.set_state(state)
        return
    saved_buffer = from_config(ReplayBuffer, saved_config)
    saved_buffer.set_state(state)
    buffer.add(list(saved_buffer.episodes))


def _get_policy_state(algorithm: Any) -> dict[str, Any]:
    if algorithm.learner_group is None:
        state: dict[str, Any] = algorithm.get_policy().get_state()
        del state["policy_spec"]  # It holds the config.
        return state
    learner = internals.get_learner(algorithm)
    state = {"learner": learner.get_state(), "kl_coeff": algorithm.config.get("kl_coeff")}
    del state["learner"]["should_module_be_updated"]  # That is `policies_to_train`.
    for name in internals.ADAPTIVE_TENSORS:
        tensors = getattr(learner, name, {})
        state[name] = {policy: tensor.detach().cpu().numpy() for policy, tensor in tensors.items()}
    if algorithm.env_runner:
        state["env_runner"] = algorithm.env_runner.get_state(not_components=["rl_module"])
    return state


def _set_policy_state(algorithm: Any, state: dict[str, Any]) -> None:
    if algorithm.learner_group is None:
        algorithm.get_policy().set_state(state)
        algorithm.env_runner.set_global_vars({"timestep": state["global_timestep"]})
        return
    learner = internals.get_learner(algorithm)
    # RLlib loads what matches and skips the rest.
    saved_shapes = _collect_shapes(state["learner"]["rl_module"])
    if saved_shapes != _collect_shapes(learner.module.get_state()):
        raise ValueError(
            f"its policies are {list(state['learner']['rl_module'])}, with other layers"
        )
    learner.set_state(state["learner"])
    if state["kl_coeff"] != algorithm.config.get("kl_coeff"):
        state["curr_kl_coeffs_per_module"] = {}
    for name in internals.ADAPTIVE_TENSORS:
        for policy, value in state[name].items():
            getattr(learner, name)[policy].data.copy_(torch.as_tensor(value))
    if algorithm.env_runner:
        algorithm.env_runner.set_state(state["env_runner"])
        algorithm.env_runner_group.sync_weights(
            from_worker_or_learner_group=algorithm.learner_group, inference_only=True
        )


def _collect_shapes(state_by_policy: dict[str, Any]) -> dict[tuple[str, str], Any]:
    return {
        (policy, name): getattr(weights, "shape", None)
        for policy, state in state_by_policy.items()
        for name, weights in state.items()
    }
