"""Records finished episodes, and summarises them under RLlib's result keys."""

import math
from statistics import fmean
from typing import Any

import gymnasium
import numpy as np
from msgspec import Struct, field

from tunecli.model.keys import flatten_dict, merge_dicts


class Episode(Struct):
    """Holds the totals of one episode. Checkpoints store the encoded field names."""

    reward: float = 0.0
    length: int = 0
    #: The last value of each numeric entry in the environment's `info`.
    info_values: dict[str, float] = field(name="numbers", default_factory=dict)
    #: In a multi-agent episode, each agent's total reward, and the policy that it used.
    agent_rewards: dict[str, float] = {}
    agent_policies: dict[str, str] = {}


class EpisodeRecorder(gymnasium.Wrapper):  # type: ignore[misc]
    """Wraps `env`, and appends each episode that ends to `finished_episodes`."""

    def __init__(self, env: Any, finished_episodes: list[Episode]) -> None:
        super().__init__(env)
        self._finished_episodes = finished_episodes
        self._episode = Episode()

    def reset(self, **options: Any) -> Any:
        """Discard an unfinished episode, and reset the environment with `options`."""
        self._episode = Episode()
        return self.env.reset(**options)

    def step(self, action: Any) -> Any:
        """Take `action`, record the step, and return the environment's result unchanged."""
        step_result = self.env.step(action)
        _, reward, terminated, truncated, info = step_result
        episode = self._episode
        episode.reward += float(reward)
        episode.length += 1
        episode.info_values.update(extract_numbers(info))
        if terminated or truncated:
            self._finished_episodes.append(episode)
        return step_result


def extract_numbers(info: dict[Any, Any]) -> dict[str, float]:
    """Return the numbers in an environment's `info`, with nested keys as `a/b`."""
    return {
        key: float(value)
        for key, value in flatten_dict(info).items()
        if isinstance(value, int | float | np.integer | np.floating | np.bool_)
    }


def summarize_episodes(episodes: list[Episode], new_episode_count: int) -> dict[str, Any]:
    """Return the statistics of `episodes` under RLlib's old and new keys; NaN if there are none.

    `new_episode_count` is the number of them that ended in this iteration.
    """
    rewards = [episode.reward for episode in episodes]
    lengths = [episode.length for episode in episodes]
    summary = {
        **_summarize_values("episode_reward", rewards),
        "episode_len_mean": fmean(lengths or [math.nan]),
        "episodes_this_iter": new_episode_count,
    }
    info_values_by_key: dict[str, list[float]] = {}
    for episode in episodes:
        for key, value in episode.info_values.items():
            info_values_by_key.setdefault(key, []).append(value)
    custom_metrics: dict[str, float] = {}
    for key, values in info_values_by_key.items():
        custom_metrics.update(_summarize_values(key, values))
    result = {
        **summary,
        "custom_metrics": custom_metrics,
        "sampler_results": summary,
        "env_runners": {
            **_summarize_values("episode_return", rewards),
            **summary,
            "episode_len_min": min(lengths, default=math.nan),
            "episode_len_max": max(lengths, default=math.nan),
            "num_episodes": new_episode_count,
        },
    }
    return merge_dicts(result, _summarize_policies(episodes))


def _summarize_policies(episodes: list[Episode]) -> dict[str, Any]:
    """Return the statistics of each policy's reward, over the agents that used it."""
    rewards_by_policy: dict[str, list[float]] = {}
    for episode in episodes:
        for agent, policy in episode.agent_policies.items():
            rewards_by_policy.setdefault(policy, []).append(episode.agent_rewards[agent])
    summary: dict[str, dict[str, float]] = {}
    for policy, rewards in rewards_by_policy.items():
        for key, value in _summarize_values("policy_reward", rewards).items():
            summary.setdefault(key, {})[policy] = value
    return summary


def _summarize_values(name: str, values: list[float]) -> dict[str, float]:
    array = np.array(values or [math.nan])
    return {
        f"{name}_mean": float(array.mean()),
        f"{name}_min": float(array.min()),
        f"{name}_max": float(array.max()),
    }
