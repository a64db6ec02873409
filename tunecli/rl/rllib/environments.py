"""Adapts environments to RLlib's networks, and records their episodes."""

from collections.abc import Callable
from statistics import fmean
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from msgspec import Struct
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from tunecli.rl import environments
from tunecli.rl.algorithm_config import EnvConfig
from tunecli.rl.episodes import Episode, EpisodeRecorder, extract_numbers
from tunecli.rl.multi_agent import ALL_AGENTS, StepResult, is_multi_agent_env, wrap_game

#: The key of RLlib's `env_config` that holds the function which creates the environment.
CREATOR_KEY = "create_env"


class EnvSpaces(Struct, frozen=True):
    """Holds the observation space and the action space that the policies see, by agent."""

    #: A single-agent environment has the one key None.
    by_agent: dict[Any, tuple[Any, Any]]

    @property
    def is_multi_agent(self) -> bool:
        """Whether the environment has a multi-agent interface."""
        return None not in self.by_agent


class CreatedEnv:
    """RLlib accepts a class, but no function, as `env`. This calls `env_config[CREATOR_KEY]`."""

    def __new__(cls, env_config: dict[str, Any]) -> Any:
        return env_config[CREATOR_KEY]()


def describe_spaces(env: Any, env_config: EnvConfig) -> EnvSpaces:
    """Return the spaces that `wrap_env` gives `env`, a result of `create_env` for `env_config`."""
    wrapped = wrap_env(env, env_config, [], is_training=False)
    if not isinstance(wrapped, RecordedGame):
        return EnvSpaces({None: (wrapped.observation_space, wrapped.action_space)})
    by_agent = {
        agent: (wrapped.observation_spaces[agent], wrapped.action_spaces[agent])
        for agent in wrapped.possible_agents
    }
    return EnvSpaces(by_agent)


def wrap_env(
    env: Any, env_config: EnvConfig, finished_episodes: list[Episode], is_training: bool
) -> Any:
    """Return `env`, a result of `create_env` for `env_config`, in the form that RLlib needs.

    Each episode that ends is appended to `finished_episodes`. Rewards are clipped if `is_training`.
    """
    if is_multi_agent_env(env):
        return RecordedGame(env, env_config, finished_episodes)
    env = environments.adapt_env(env, env_config)
    if is_training:
        env = environments.add_training_wrappers(env, env_config, finished_episodes)
    else:
        env = gymnasium.wrappers.TimeLimit(env, env_config.evaluation_horizon)
        env = EpisodeRecorder(env, finished_episodes)
    space, convert = _adapt_observation_space(env.observation_space)
    return gymnasium.wrappers.TransformObservation(env, convert, space)


def _adapt_observation_space(space: Any) -> tuple[Any, Callable[[Any], Any]]:
    """Return a float vector or channels-last image for `space`, and a conversion to it."""
    if not environments.is_image(space):
        flat_space = spaces.flatten_space(space)
        bounds = np.full(flat_space.shape, np.inf, np.float32)

        def flatten_observation(observation: Any) -> Any:
            return np.array(spaces.flatten(space, observation), np.float32)

        return spaces.Box(-bounds, bounds), flatten_observation

    channel_axis = int(np.argmin(space.shape))

    def scale_image(image: Any) -> Any:
        return np.moveaxis(image, channel_axis, -1).astype(np.float32, order="C") / 255

    return spaces.Box(0, 1, scale_image(space.low).shape, np.float32), scale_image


class RecordedGame(MultiAgentEnv):  # type: ignore[misc]
    """Wraps the multi-agent `env` as `env_config` specifies. See `wrap_env`.

    An episode's reward is the sum over its agents, and each of its `info` values is their mean.
    """

    def __init__(self, env: Any, env_config: EnvConfig, finished_episodes: list[Episode]) -> None:
        super().__init__()
        self._game = wrap_game(env)
        self._config = env_config
        self._finished_episodes = finished_episodes
        self.possible_agents = self._game.list_agents()
        self.agents = list(self.possible_agents)
        self.observation_spaces = {}
        self.action_spaces = {}
        self._converters = {}
        self._action_offsets = {}
        for agent in self.possible_agents:
            observation_space, action_space = self._game.get_spaces(agent)
            space, self._converters[agent] = _adapt_observation_space(observation_space)
            self.observation_spaces[agent] = space
            if environments.has_nonzero_start(action_space):
                self._action_offsets[agent] = action_space.start
                action_space = environments.make_zero_based_space(action_space)
            self.action_spaces[agent] = action_space
        self.observation_space = spaces.Dict(self.observation_spaces)
        self.action_space = spaces.Dict(self.action_spaces)
        #: The episode that is running or, until the next reset, that has just ended.
        self.episode = Episode()
        self._info_values_by_agent: dict[Any, dict[str, float]] = {}
        #: The latest observation of each agent that is not done.
        self._latest_observations: dict[Any, Any] = {}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        """Discard an unfinished episode, and start another with `seed`."""
        self.episode = Episode()
        self._info_values_by_agent = {}
        self._latest_observations = {}
        observations, infos = self._game.reset(seed)
        return self._convert_observations(observations), _select_agents(infos, observations)

    def step(self, actions: dict[Any, Any]) -> StepResult:
        """Take `actions`, record the step, and return it with adapted observations and rewards."""
        if self._action_offsets:
            actions = {
                agent: action + self._action_offsets.get(agent, 0)
                for agent, action in actions.items()
            }
        observations, rewards, terminations, truncations, infos = self._game.step(actions)
        observations = self._convert_observations(observations)
        self._record_step(rewards, infos)
        terminations = {ALL_AGENTS: False, **terminations}
        truncations = {ALL_AGENTS: False, **truncations}
        if self._config.bootstraps_at_end:
            truncations.update({agent: True for agent, is_done in terminations.items() if is_done})
            terminations = dict.fromkeys(terminations, False)
        if not terminations[ALL_AGENTS] and self.episode.length == self._config.horizon:
            truncations[ALL_AGENTS] = True
        if truncations[ALL_AGENTS]:
            # RLlib needs a last observation from every agent, also one that waits for its turn.
            observations = {**self._latest_observations, **observations}
            rewards = {**dict.fromkeys(observations, 0.0), **rewards}
        for agent in observations:
            if terminations.get(agent) or truncations.get(agent):
                del self._latest_observations[agent]
        if terminations[ALL_AGENTS] or truncations[ALL_AGENTS]:
            self._finish_episode()
        if self._config.clip_rewards:
            rewards = {
                agent: environments.clip_reward(reward, self._config.clip_rewards)
                for agent, reward in rewards.items()
            }
        return observations, rewards, terminations, truncations, _select_agents(infos, observations)

    def close(self) -> None:
        """Close the wrapped environment."""
        self._game.close()

    def _convert_observations(self, observations: dict[Any, Any]) -> dict[Any, Any]:
        converted = {agent: self._converters[agent](value) for agent, value in observations.items()}
        self._latest_observations.update(converted)
        for agent in converted:
            self.episode.agent_rewards.setdefault(str(agent), 0.0)
        return converted

    def _record_step(self, rewards: dict[Any, Any], infos: dict[Any, Any]) -> None:
        episode = self.episode
        episode.length += 1
        for agent, reward in rewards.items():
            episode.reward += float(reward)
            previous_total = episode.agent_rewards.get(str(agent), 0.0)
            episode.agent_rewards[str(agent)] = previous_total + float(reward)
        for agent, info in infos.items():
            if isinstance(info, dict):
                self._info_values_by_agent.setdefault(agent, {}).update(extract_numbers(info))

    def _finish_episode(self) -> None:
        values_by_key: dict[str, list[float]] = {}
        for info_values in self._info_values_by_agent.values():
            for key, value in info_values.items():
                values_by_key.setdefault(key, []).append(value)
        self.episode.info_values = {key: fmean(values) for key, values in values_by_key.items()}
        self._finished_episodes.append(self.episode)


def record_policies(*, episode: Any, env: Any, env_index: int, **_: Any) -> None:
    """RLlib's `on_episode_end`: store the policy that each agent of `episode` used."""
    recorded = env.envs[env_index].unwrapped.episode
    for agent in episode.agent_ids:
        if str(agent) in recorded.agent_rewards:
            recorded.agent_policies[str(agent)] = str(episode.module_for(agent))


def _select_agents(infos: dict[Any, Any], observations: dict[Any, Any]) -> dict[Any, Any]:
    """RLlib rejects an `info` for an agent without an observation."""
    return {agent: infos.get(agent, {}) for agent in observations}
