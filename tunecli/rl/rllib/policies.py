"""Determines the policies of a multi-agent trial, and which agent uses which."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

from ray.rllib.policy.policy import PolicySpec

from tunecli.model.errors import TuneError, format_name_suggestion
from tunecli.registry import is_reference, load_reference
from tunecli.rl.rllib.environments import EnvSpaces
from tunecli.rl.rllib.keys import PER_POLICY_ATTRIBUTES


def configure_policies(
    config: Any, options: dict[str, Any], env_spaces: EnvSpaces, spec_directory: str
) -> None:
    """Set the policies and their mapping on the RLlib config `config`.

    Args:
        config: The `AlgorithmConfig` to change.
        options: The values under the trial's `multiagent` key.
        env_spaces: The spaces of the environment's agents.
        spec_directory: The directory against which references are resolved.

    Raises:
        TuneError: If an agent has no policy, or agents with different spaces share one.
    """
    agents = list(env_spaces.by_agent)
    overrides_by_policy = _read_policies(options.get("policies"))
    mapping_function = _load_callable(options.get("policy_mapping_fn"), spec_directory)
    if mapping_function and options.get("policy_mapping"):
        raise TuneError("multiagent has both policy_mapping and policy_mapping_fn. Keep one.")
    if mapping_function:
        if not callable(mapping_function):
            raise TuneError("multiagent/policy_mapping_fn must be a reference such as file.py:name")
        policy_by_agent = _probe_mapping_function(mapping_function, agents, overrides_by_policy)
    else:
        policy_by_agent = _map_agents(options.get("policy_mapping"), agents, overrides_by_policy)

        def mapping_function(agent: Any, *_: Any, **__: Any) -> str:
            return policy_by_agent[agent]

    if not overrides_by_policy:
        overrides_by_policy = {policy: {} for policy in policy_by_agent.values()}
    _check_policies_exist("the mapping", list(policy_by_agent.values()), overrides_by_policy)
    if list(overrides_by_policy) == ["default_policy"]:
        raise TuneError("RLlib reserves the policy name 'default_policy' for one agent. Rename it.")
    policies_to_train = _load_callable(options.get("policies_to_train"), spec_directory)
    if policies_to_train is not None and not callable(policies_to_train):
        if not isinstance(policies_to_train, list | tuple | set) or not policies_to_train:
            raise TuneError("multiagent/policies_to_train must be a non-empty list of policies")
        policies_to_train = [str(policy) for policy in policies_to_train]
        _check_policies_exist("policies_to_train", policies_to_train, overrides_by_policy)

    specs = {}
    for policy in overrides_by_policy:
        observation_space, action_space = _select_spaces(policy, policy_by_agent, env_spaces)
        specs[policy] = PolicySpec(observation_space=observation_space, action_space=action_space)
    config.multi_agent(
        policies=specs, policy_mapping_fn=mapping_function, policies_to_train=policies_to_train
    )
    for policy, overrides in overrides_by_policy.items():
        _check_overrides(config, policy, overrides)
        if overrides:
            config.rl_module(algorithm_config_overrides_per_module={policy: overrides})


def _load_callable(value: Any, spec_directory: str) -> Any:
    if is_reference(value):
        return load_reference(value, spec_directory)
    return value


def _read_policies(policies: Any) -> dict[str, dict[str, Any]]:
    """Return the config overrides of each policy in the value of `multiagent/policies`."""
    if policies is None:
        return {}
    if isinstance(policies, set):
        policies = sorted(policies)
    if isinstance(policies, list | tuple):
        return {str(policy): {} for policy in policies}
    if not isinstance(policies, dict):
        raise TuneError(f"multiagent/policies must be a list or a mapping, not {policies!r}")
    overrides_by_policy = {}
    for policy, spec in policies.items():
        if isinstance(spec, list | tuple) and len(spec) == 4:
            spec = PolicySpec(*spec)
        if isinstance(spec, PolicySpec):
            if spec.policy_class is not None:
                raise TuneError(f"policy {policy!r}: RLlib's new API stack has no policy classes")
            spec = spec.config
        if not isinstance(spec, dict | None):
            raise TuneError(f"policy {policy!r} must be null or a mapping of keys, not {spec!r}")
        overrides_by_policy[str(policy)] = dict(spec or {})
    return overrides_by_policy


def _probe_mapping_function(
    function: Callable[..., Any], agents: list[Any], policies: dict[str, Any]
) -> dict[Any, str]:
    """Return the policy of each agent, or nothing if `function` needs a real episode."""
    try:
        return {agent: function(agent, None) for agent in agents}
    except (AttributeError, TypeError) as error:
        if policies:
            return {}
        raise TuneError(
            f"policy_mapping_fn(agent_id, None) failed: {error}. If it needs the episode, list the "
            "policies under multiagent/policies."
        ) from None


def _map_agents(mapping: Any, agents: list[Any], policies: dict[str, Any]) -> dict[Any, str]:
    if mapping is None:
        if len(policies) == 1:
            return dict.fromkeys(agents, next(iter(policies)))
        if policies and policies.keys() != set(map(str, agents)):
            raise TuneError(
                f"multiagent needs policy_mapping, because the policies {list(policies)} are not "
                f"named after the agents {agents}"
            )
        return {agent: str(agent) for agent in agents}
    if not isinstance(mapping, dict):
        raise TuneError(f"multiagent/policy_mapping must map agents to policies, not {mapping!r}")
    policy_by_agent: dict[Any, str] = {}
    for pattern, policy in mapping.items():
        matches = [agent for agent in agents if fnmatchcase(str(agent), str(pattern))]
        if not matches:
            raise TuneError(f"policy_mapping: {pattern!r} matches none of the agents {agents}")
        for agent in matches:
            policy_by_agent.setdefault(agent, str(policy))
    return {agent: policy_by_agent.get(agent, str(agent)) for agent in agents}


def _check_policies_exist(source: str, names: list[str], policies: dict[str, Any]) -> None:
    for name in names:
        if name not in policies:
            raise TuneError(
                f"{source} names policy {name!r}, but the policies are {list(policies)}."
                f"{format_name_suggestion(str(name), policies)}"
            )


def _select_spaces(
    policy: str, policy_by_agent: dict[Any, str], env_spaces: EnvSpaces
) -> tuple[Any, Any]:
    agents = [agent for agent, name in policy_by_agent.items() if name == policy]
    agents = agents or list(env_spaces.by_agent)  # A mapping function may give it to any agent.
    spaces = env_spaces.by_agent[agents[0]]
    for agent in agents:
        if env_spaces.by_agent[agent] != spaces:
            raise TuneError(
                f"agents {agents[0]!r} and {agent!r} cannot share policy {policy!r}, because their "
                f"spaces differ: {spaces} and {env_spaces.by_agent[agent]}"
            )
    return spaces


def _check_overrides(config: Any, policy: str, overrides: dict[str, Any]) -> None:
    supported_keys = [key for key in PER_POLICY_ATTRIBUTES if hasattr(config, key)]
    for key in overrides:
        if key not in supported_keys:
            raise TuneError(
                f"policy {policy!r} cannot have its own {key!r}. The keys that can differ between "
                f"policies are {', '.join(supported_keys)}."
            )
