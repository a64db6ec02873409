"""Translates a trial's config, with the keys of any RLlib version, to `RLlibSettings`."""

import math
from functools import partial
from typing import Any

from msgspec.structs import replace

from tunecli.model.errors import TuneError
from tunecli.model.stopping import StopRules
from tunecli.rl import key_effects
from tunecli.rl.config import ConfigReader, flatten_groups
from tunecli.rl.config_keys import get_settings_by_key
from tunecli.rl.rllib import keys
from tunecli.rl.rllib.settings import RLlibSettings
from tunecli.rl.schedules import PiecewiseLinearSchedule, build_schedule, compute_horizon
from tunecli.rl.translation import build_env_config, build_epsilon_schedule
from tunecli.rl.value_parsers import ACTIVATIONS

_DEFAULT_STEPS_PER_ITERATION = 1000
_DEFAULT_PPO_BATCH_SIZE = 4000
_DEFAULT_ASYNCHRONOUS_BATCH_SIZE = 500
_DEFAULT_ASYNCHRONOUS_FRAGMENT_LENGTH = 50
_DEFAULT_REPLAY_BETA = 0.4
_EPSILON_SETTINGS = (
    "exploration_initial_eps",
    "exploration_final_eps",
    "exploration_config/epsilon_timesteps",
    "exploration_fraction",
    "schedule_max_timesteps",
)
#: RLlib's attributes that have the name of a setting but another meaning.
_UNSHARED_KEYS_BY_ALGORITHM = {"DreamerV3": ("gae_lambda",)}


def translate_config(
    algorithm: str, config: dict[str, Any], stop_rules: StopRules, spec_directory: str
) -> RLlibSettings:
    """Translate a trial's config. `builder` then checks the attributes against RLlib's.

    Args:
        algorithm: The name of an RLlib algorithm.
        config: The trial's config.
        stop_rules: The trial's stop rules, which give schedules the length of the run.
        spec_directory: The directory against which references are resolved.

    Raises:
        TuneError: If a value is invalid, two keys conflict, or a key is only SB3's.
    """
    return _Translator(algorithm, config, stop_rules, spec_directory).translate()


class _Translator:
    """Reads the keys that SB3 shares through a `ConfigReader`, and the others from `_remaining`."""

    def __init__(
        self, algorithm: str, config: dict[str, Any], stop_rules: StopRules, spec_directory: str
    ) -> None:
        self._algorithm = algorithm
        self._similar_algorithm = keys.SIMILAR_ALGORITHMS.get(algorithm, "PPO")
        self._stop_rules = stop_rules
        self._spec_directory = spec_directory
        self._values = dict(flatten_groups(config))
        if algorithm == "APPO":  # Unlike in PPO, kl_coeff has no effect by default.
            self._values.setdefault("use_kl_loss", False)
        shared_keys = set(get_settings_by_key(self._similar_algorithm))
        shared_keys.difference_update(_UNSHARED_KEYS_BY_ALGORITHM.get(algorithm, ()))
        shared_values = {key: value for key, value in self._values.items() if key in shared_keys}
        self._remaining = {
            key: value for key, value in self._values.items() if key not in shared_keys
        }
        self._reader = ConfigReader(algorithm, shared_values, self._similar_algorithm)
        self._settings = RLlibSettings(algorithm=algorithm, env=build_env_config(self._reader))

    def translate(self) -> RLlibSettings:
        self._copy_settings()
        self._translate_sampling()
        self._translate_schedules()
        self._translate_networks()
        self._translate_evaluation()
        self._translate_exploration()
        if self._algorithm in (*keys.REPLAY_ALGORITHMS, "DreamerV3"):
            self._translate_replay_buffer()
        if self._algorithm in keys.OFFLINE_ALGORITHMS:
            self._translate_input()
        self._reader.consume_value("schedule_max_timesteps")
        unapplied_keys = self._reader.get_unapplied_keys()
        if unapplied_keys:
            raise TuneError(
                f"RLlib's {self._algorithm} cannot apply config key "
                f"{', '.join(map(repr, unapplied_keys))}. Remove it."
            )
        for key, value in self._remaining.items():
            self._translate_remaining_key(key, value)
        return self._settings

    def _set_attribute(self, attribute: str, value: Any, user_key: str) -> None:
        self._settings.attributes[attribute] = value
        self._settings.user_keys[attribute] = user_key

    def _drop_setting(self, name: str) -> None:
        if self._reader.consume_value(name) is not None:
            self._settings.dropped_keys.append(self._reader.get_user_key(name))

    def _copy_settings(self) -> None:
        reader = self._reader
        if self._algorithm in keys.ASYNCHRONOUS_ALGORITHMS:
            self._drop_setting("gae_lambda")  # V-trace replaces GAE.
        for name, attribute in keys.ATTRIBUTES_BY_SETTING[self._similar_algorithm].items():
            value = reader.consume_value(name)
            if value is not None and reader.get_user_key(name) not in self._settings.dropped_keys:
                self._set_attribute(attribute, value, reader.get_user_key(name))
        attributes = self._settings.attributes
        if attributes.get("grad_clip") == math.inf:
            attributes["grad_clip"] = None
        if "train_batch_size_per_learner" in self._values:  # One learner does the work of all.
            attributes["train_batch_size_per_learner"] *= self._values.get("num_learners") or 1

    def _translate_sampling(self) -> None:
        settings = self._settings
        attributes = settings.attributes
        frequency = self._reader.peek_value("train_freq")
        if frequency == "auto":
            self._reader.consume_value("train_freq")
        elif frequency and frequency[1] == "step":
            self._reader.consume_value("train_freq")
            attributes["rollout_fragment_length"] = frequency[0]
        if self._algorithm in (*keys.ASYNCHRONOUS_ALGORITHMS, *keys.REPLAY_ALGORITHMS):
            # RLlib's default is a time, with which a seed would not determine the results.
            attributes["min_time_s_per_iteration"] = None
            attributes.setdefault(
                "min_sample_timesteps_per_iteration", _DEFAULT_STEPS_PER_ITERATION
            )
        if self._algorithm in keys.ASYNCHRONOUS_ALGORITHMS:
            self._limit_env_count_to_batch()
        elif self._algorithm == "PPO":
            self._fit_fragments_to_batch()
        has_range = self._algorithm == "DQN" and isinstance(attributes.get("n_step"), tuple)
        if has_range and "rollout_fragment_length" in attributes:  # RLlib cannot validate it.
            raise TuneError("a range for DQN's n_step needs rollout_fragment_length: auto")

    def _limit_env_count_to_batch(self) -> None:
        """All environments step together, so one fragment from each must fit in a batch."""
        settings = self._settings
        attributes = settings.attributes
        size = attributes.get("train_batch_size_per_learner", _DEFAULT_ASYNCHRONOUS_BATCH_SIZE)
        length = attributes.get("rollout_fragment_length", _DEFAULT_ASYNCHRONOUS_FRAGMENT_LENGTH)
        if length == "auto" or length * settings.env.count <= size:
            return
        env_count = max(1, size // length)
        settings.warnings.append(
            f"{env_count} of the {settings.env.count} environments fill a batch of {size} steps "
            f"with fragments of {length}, so the trial has only those"
        )
        settings.env = replace(settings.env, count=env_count)

    def _fit_fragments_to_batch(self) -> None:
        settings = self._settings
        size = settings.attributes.get("train_batch_size_per_learner", _DEFAULT_PPO_BATCH_SIZE)
        length = settings.attributes.get("rollout_fragment_length", "auto")
        if length != "auto" and size % (length * settings.env.count):
            settings.attributes["rollout_fragment_length"] = "auto"
            settings.warnings.append(
                f"{self._reader.get_user_key('rollout_fragment_length')} {length} in "
                f"{settings.env.count} environment(s) does not divide the batch size of {size} "
                "steps, so it is auto instead"
            )

    def _get_horizon(self, setting_name: str) -> float:
        attributes = self._settings.attributes
        steps = attributes.get("min_sample_timesteps_per_iteration", 0)
        if self._algorithm == "PPO":
            batch_size = attributes.get("train_batch_size_per_learner", _DEFAULT_PPO_BATCH_SIZE)
            steps = batch_size * max(1, math.ceil(steps / batch_size))
        explicit_horizon = self._reader.consume_value("schedule_max_timesteps")
        user_key = self._reader.get_user_key(setting_name)
        steps_per_iteration = steps or _DEFAULT_STEPS_PER_ITERATION
        return explicit_horizon or compute_horizon(self._stop_rules, steps_per_iteration, user_key)

    def _translate_schedules(self) -> None:
        reader = self._reader
        rate_setting = self._select_setting("learning_rate", "lr_schedule")
        if self._similar_algorithm == "SAC":
            rate_names = ["actor_lr", "critic_lr", "alpha_lr"]
            if self._algorithm == "IQL":
                rate_names.remove("alpha_lr")
            if all(reader.peek_value(name) is not None for name in rate_names):
                self._drop_setting(rate_setting)
            for name in rate_names:
                is_set = reader.peek_value(name) is not None
                self._set_schedule(name, name if is_set else rate_setting)
        else:
            self._set_schedule("lr", rate_setting)
        if self._similar_algorithm == "PPO":
            setting = self._select_setting("ent_coef", "entropy_coeff_schedule")
            self._set_schedule("entropy_coeff", setting)
            if isinstance(reader.peek_value("clip_range"), float):
                self._set_schedule("clip_param", "clip_range")

    def _select_setting(self, name: str, overriding_name: str) -> str:
        if self._reader.peek_value(overriding_name) is None:
            return name
        self._drop_setting(name)
        return overriding_name

    def _set_schedule(self, attribute: str, setting_name: str) -> None:
        value = self._reader.consume_value(setting_name)
        if value is None:
            return
        user_key = self._reader.get_user_key(setting_name)
        get_horizon = partial(self._get_horizon, setting_name)
        schedule = build_schedule(value, get_horizon, self._spec_directory)
        if not isinstance(schedule, PiecewiseLinearSchedule):
            raise TuneError(
                f"with RLlib, config key {user_key!r} must be a number or a list of "
                "[timestep, value] pairs, not a function"
            )
        self._set_attribute(attribute, _convert_schedule(schedule), user_key)

    def _translate_networks(self) -> None:
        reader = self._reader
        model = self._settings.model
        layers = reader.peek_value("policy_kwargs/net_arch")
        if isinstance(layers, list):
            model["fcnet_hiddens"] = reader.consume_value("policy_kwargs/net_arch")
        activation = reader.peek_value("policy_kwargs/activation_fn")
        if activation in ACTIVATIONS:
            reader.consume_value("policy_kwargs/activation_fn")
            model["fcnet_activation"] = ACTIVATIONS[activation]
        head_layers = reader.consume_value("hiddens")
        if head_layers is not None:
            model["head_fcnet_hiddens"] = head_layers
        reader.reject_combination("policy_kwargs/net_arch", "actor_hiddens", "critic_hiddens")
        actor_layers = reader.consume_value("actor_hiddens")
        critic_layers = reader.consume_value("critic_hiddens")
        if actor_layers != critic_layers:
            raise TuneError(
                f"RLlib's {self._algorithm} has the same layers in its actor and its critics, but "
                f"the config has {actor_layers} and {critic_layers}. Set model/fcnet_hiddens."
            )
        if actor_layers is not None:
            model["fcnet_hiddens"] = actor_layers
        self._settings.adam_epsilon = reader.consume_value("adam_epsilon")

    def _translate_evaluation(self) -> None:
        reader = self._reader
        settings = self._settings
        if not settings.attributes.get("evaluation_interval"):
            for name in ("env_config", "explore"):
                self._drop_setting(f"evaluation_config/{name}")
        if not settings.attributes.get("evaluation_interval") or (
            reader.peek_value("evaluation_duration") == "auto"  # It needs parallel evaluation.
        ):
            self._drop_setting("evaluation_duration")
            self._drop_setting("evaluation_duration_unit")
            settings.attributes["evaluation_duration"] = 10
        else:
            for name in ("evaluation_duration", "evaluation_duration_unit"):
                if reader.peek_value(name) is not None:
                    settings.attributes[name] = reader.consume_value(name)
        for name in ("env_config", "explore"):
            value = reader.consume_value(f"evaluation_config/{name}")
            if value is not None:
                settings.evaluation_overrides[name] = value

    def _translate_exploration(self) -> None:
        reader = self._reader
        settings = self._settings
        exploration_type = reader.peek_value("exploration_config/type")
        if self._algorithm != "DQN":
            if exploration_type == "StochasticSampling":
                reader.consume_value("exploration_config/type")
            return
        reader.consume_value("exploration_config/type")
        settings.uses_old_stack = bool(self._remaining.get("noisy"))
        if exploration_type not in (None, "EpsilonGreedy"):
            settings.uses_old_stack = True
            exploration = {"type": exploration_type}
            for key in [key for key in self._remaining if key.startswith("exploration_config/")]:
                exploration[key.partition("/")[2]] = self._remaining.pop(key)
            settings.attributes["exploration_config"] = exploration
        elif reader.peek_value("epsilon") is not None:
            self._set_schedule("epsilon", "epsilon")
            for name in _EPSILON_SETTINGS:
                self._drop_setting(name)
        elif any(reader.peek_value(name) is not None for name in _EPSILON_SETTINGS):
            schedule = build_epsilon_schedule(reader, self._get_horizon)
            settings.attributes["epsilon"] = _convert_schedule(schedule)

    def _translate_replay_buffer(self) -> None:
        buffer = self._settings.replay_buffer
        capacity = self._reader.consume_value("buffer_size")
        if capacity:
            buffer["capacity"] = capacity
        values = {}
        for key in list(self._remaining):
            name = key.removeprefix("replay_buffer_config/")
            is_replay_key = name != key or "prioritized_replay" in key
            is_applied = not key_effects.is_inert(key) and not self._is_without_effect(key)
            if (is_replay_key or key == "beta_annealing_fraction") and is_applied:
                values[name.removeprefix("prioritized_replay_")] = self._remaining.pop(key)
        buffer_type = values.pop("type", None)
        if buffer_type:
            buffer["is_prioritized"] = "Prioritized" in str(buffer_type)
        if "prioritized_replay" in values:
            buffer["is_prioritized"] = values.pop("prioritized_replay")
        final_beta = values.pop("final_prioritized_replay_beta", None)
        if final_beta is not None:
            steps = values.pop("beta_annealing_timesteps", None)
            if steps is None:
                fraction = values.pop("beta_annealing_fraction", 0.2)
                steps = fraction * self._get_horizon("final_prioritized_replay_beta")
            points = ((0, values.get("beta", _DEFAULT_REPLAY_BETA)), (steps, final_beta))
            self._settings.beta_schedule = PiecewiseLinearSchedule(points)
        buffer.update(values)

    def _translate_input(self) -> None:
        paths = self._remaining.pop("input", None) or self._remaining.pop("input_", None)
        if paths == "dataset":
            paths = self._remaining.pop("input_config/paths", None)
            self._remaining.pop("input_config/format", None)  # The files' suffixes give it.
        if not paths or paths == "sampler":
            raise TuneError(
                f"{self._algorithm} learns from recorded data. Set config key 'input' to its path."
            )
        self._settings.input_paths = paths

    def _is_without_effect(self, key: str) -> bool:
        is_default = key_effects.is_common_default(key, self._values[key])
        return is_default or key_effects.is_disabled_parameter(key, self._values)

    def _translate_remaining_key(self, key: str, value: Any) -> None:
        settings = self._settings
        group, _, name = key_effects.unify_model_group(key).rpartition("/")
        if key in key_effects.ITERATION_TIME_KEYS:
            self._set_attribute(keys.RENAMED_KEYS.get(key, key), value, key)
        elif key_effects.is_inert(key):
            settings.dropped_keys.append(key)
        elif group == "model" and name.endswith("_activation") and value is None:
            settings.model[keys.RENAMED_MODEL_KEYS.get(name, name)] = "linear"
        elif key_effects.is_common_default(key, value):
            return
        elif key_effects.is_disabled_parameter(key, self._values):
            settings.dropped_keys.append(key)
        elif group == "model" and name == "lstm_use_prev_action_reward":
            settings.model.update(lstm_use_prev_action=value, lstm_use_prev_reward=value)
        elif group == "model" or key == "vf_share_layers":
            settings.model[keys.RENAMED_MODEL_KEYS.get(name, name)] = value
        elif group in ("", "multiagent") and name in keys.MULTI_AGENT_KEYS:
            settings.multi_agent[name] = value
        elif group == "evaluation_config":
            settings.evaluation_overrides[name] = value
        elif group == "multiagent":
            self._set_attribute(name, value, key)
        else:
            self._set_attribute(keys.RENAMED_KEYS.get(key, key), value, key)


def _convert_schedule(schedule: PiecewiseLinearSchedule) -> Any:
    """Return a number, or points in RLlib's form: integer timesteps that start at 0."""
    if len(schedule.points) == 1:
        return schedule.points[0][1]
    initial_value = schedule.points[0][1]
    points = [[0, initial_value]]
    points += [[math.ceil(timestep), value] for timestep, value in schedule.points if timestep > 0]
    if len(points) == 1:
        return schedule.points[-1][1]
    return points
