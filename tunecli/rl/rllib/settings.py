"""The result of translating a trial's config to RLlib's terms."""

from typing import Any

from msgspec import Struct

from tunecli.rl.algorithm_config import EnvConfig
from tunecli.rl.schedules import Schedule


class RLlibSettings(Struct, kw_only=True):
    """Holds a trial's config, divided by what applies each part."""

    algorithm: str
    env: EnvConfig
    #: The values for attributes of the `AlgorithmConfig`.
    attributes: dict[str, Any] = {}
    #: The fields of `DefaultModelConfig`.
    model: dict[str, Any] = {}
    #: The values of `keys.MULTI_AGENT_KEYS`.
    multi_agent: dict[str, Any] = {}
    #: `capacity`, `alpha`, `beta` and so on, and `is_prioritized`.
    replay_buffer: dict[str, Any] = {}
    #: The attributes and `env_config` that differ during evaluation.
    evaluation_overrides: dict[str, Any] = {}
    #: The path of recorded data, or a list of paths, for an offline algorithm.
    input_paths: Any = None
    adam_epsilon: float | None = None
    #: The exponent of prioritised replay's importance weights, if it is annealed.
    beta_schedule: Schedule | None = None
    #: Whether the config needs a feature of DQN that only RLlib's old API stack has.
    uses_old_stack: bool = False
    #: The user's key for each attribute, where the names differ.
    user_keys: dict[str, str] = {}
    #: The user's keys that have no effect on this config.
    dropped_keys: list[str] = []
    warnings: list[str] = []
