"""Gives PettingZoo's two interfaces and RLlib's `MultiAgentEnv` one interface: RLlib's."""

import sys
from typing import Any

#: The key in the terminations and truncations of a step that refers to the entire episode.
ALL_AGENTS = "__all__"

#: Observations, rewards, terminations, truncations and infos, each by agent.
StepResult = tuple[dict[Any, Any], dict[Any, Any], dict[Any, Any], dict[Any, Any], dict[Any, Any]]


class MultiAgentGame:
    """Wraps `env`, an RLlib `MultiAgentEnv`. Subclasses wrap PettingZoo's environments."""

    def __init__(self, env: Any) -> None:
        self._env = env

    def list_agents(self) -> list[Any]:
        """Return the ids of all agents that can take part in an episode."""
        agents = getattr(self._env, "possible_agents", None) or getattr(self._env, "agents", None)
        if not agents:
            agents, _ = self.reset(seed=0)
        return list(agents)

    def get_spaces(self, agent: Any) -> tuple[Any, Any]:
        """Return the observation space and the action space of `agent`."""
        return self._env.get_observation_space(agent), self._env.get_action_space(agent)

    def reset(self, seed: int | None) -> tuple[dict[Any, Any], dict[Any, Any]]:
        """Start an episode with `seed`. Return observations and infos of the agents that act."""
        observations, infos = self._env.reset(seed=seed, options=None)
        return observations, infos or {}

    def step(self, actions: dict[Any, Any]) -> StepResult:
        """Take `actions`, which has an entry for each agent that was given an observation."""
        result: StepResult = self._env.step(actions)
        return result

    def close(self) -> None:
        """Close the environment."""
        self._env.close()


class _ParallelGame(MultiAgentGame):
    def get_spaces(self, agent: Any) -> tuple[Any, Any]:
        return self._env.observation_space(agent), self._env.action_space(agent)

    def step(self, actions: dict[Any, Any]) -> StepResult:
        return self._mark_episode_end(self._env.step(actions))

    def _mark_episode_end(self, result: StepResult) -> StepResult:
        observations, rewards, terminations, truncations, infos = result
        # In one step, some agents may be terminated and the others truncated.
        is_over = all(
            terminations.get(agent) or truncations.get(agent) for agent in self._env.agents
        )
        is_truncated = is_over and any(truncations.values())
        terminations = {**terminations, ALL_AGENTS: is_over and not is_truncated}
        truncations = {**truncations, ALL_AGENTS: is_truncated}
        return observations, rewards, terminations, truncations, infos


class _TurnBasedGame(_ParallelGame):
    def reset(self, seed: int | None) -> tuple[dict[Any, Any], dict[Any, Any]]:
        self._env.reset(seed=seed)
        observation, _, _, _, info = self._env.last()
        agent = self._env.agent_selection
        return {agent: observation}, {agent: info}

    def step(self, actions: dict[Any, Any]) -> StepResult:
        env = self._env
        env.step(actions[env.agent_selection])
        result: StepResult = ({}, {}, {}, {}, {})
        _, _, terminations, truncations, _ = result
        while env.agents:
            agent = env.agent_selection
            for values, value in zip(result, env.last(), strict=True):
                values[agent] = value
            if not (terminations[agent] or truncations[agent]):
                break
            env.step(None)  # PettingZoo removes an agent that is done on its next turn.
        return self._mark_episode_end(result)


_GAME_CLASSES = (
    ("pettingzoo", "ParallelEnv", _ParallelGame),
    ("pettingzoo", "AECEnv", _TurnBasedGame),
    ("ray.rllib.env.multi_agent_env", "MultiAgentEnv", MultiAgentGame),
)


def is_multi_agent_env(env: Any) -> bool:
    """Return whether `env` is a PettingZoo environment or an RLlib `MultiAgentEnv`."""
    return _find_game_class(env) is not None


def wrap_game(env: Any) -> MultiAgentGame:
    """Return the `MultiAgentGame` for `env`, for which `is_multi_agent_env` is true."""
    game_class = _find_game_class(env)
    assert game_class
    return game_class(env)


def _find_game_class(env: Any) -> type[MultiAgentGame] | None:
    for module_name, class_name, game_class in _GAME_CLASSES:
        # A library that has not been imported has no instances.
        module = sys.modules.get(module_name)
        if module and isinstance(env, getattr(module, class_name)):
            return game_class
    return None
