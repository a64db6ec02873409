"""Creates an environment from an id, a reference, a registered name, a class or a function."""

import re
import sys
from collections.abc import Callable
from copy import deepcopy
from importlib import import_module
from importlib.util import find_spec
from inspect import Parameter
from types import ModuleType
from typing import Any

import gymnasium
from gymnasium.envs.registration import find_highest_version, get_env_id, parse_env_id

from tunecli import registry
from tunecli.model.errors import TuneError, format_name_suggestion
from tunecli.model.serialization import describe_object
from tunecli.model.signatures import get_signature
from tunecli.registry import is_reference, load_reference
from tunecli.rl.algorithm_config import EnvConfig
from tunecli.rl.atari import resolve_deterministic_id

#: A creator whose first parameter's name has one of these suffixes takes `env_config` as one dict.
_CONFIG_PARAMETER_SUFFIXES = ("config", "conf", "cfg", "context", "ctx")
_PETTINGZOO_ID = re.compile(r"(atari|butterfly|classic|sisl)/\w+[-_]v\d+")
#: A pattern of Gymnasium ids, and the module that registers them.
_REGISTERING_MODULES = (
    (r"^ALE/|(NoFrameskip|Deterministic)-v\d", "ale_py"),
    (r"^(MiniGrid|BabyAI)-", "minigrid"),
    (r"BulletEnv-v\d", "pybullet_envs_gymnasium"),
    (r"^Vizdoom", "vizdoom.gymnasium_wrapper"),
)
_INSTALL_COMMANDS = {
    "ale_py": "pip install '.[atari]' in your clone of tunecli",
    "pettingzoo": "pip install '.[rllib]' in your clone of tunecli",
    "ray": "pip install '.[rllib]' in your clone of tunecli",
    "imageio": "pip install 'gymnasium[mujoco]'",
    "minigrid": "pip install minigrid",
    "mpe2": "pip install mpe2",
    "pybullet_envs_gymnasium": "pip install pybullet_envs_gymnasium",
    "pygame": "pip install pygame-ce",
    "vizdoom": "pip install vizdoom",
}
_OLD_EXAMPLES_PACKAGE = "ray.rllib.examples.env."
_EXAMPLES_PACKAGE = "ray.rllib.examples.envs.classes."


class RetiredEnvError(TuneError):
    """Reports that `current_id` has replaced `env_id`."""

    def __init__(self, env_id: str, current_id: str) -> None:
        super().__init__(f"env {env_id!r} is deprecated. The current version is {current_id!r}.")
        self.current_id = current_id


class EnvContext(dict[str, Any]):
    """Holds `env_config`, with the attributes that environments written for RLlib read."""

    worker_index = 0
    num_workers = 0
    vector_index = 0


def create_env(env_config: EnvConfig, spec_directory: str, vector_index: int = 0) -> Any:
    """Create one environment, of any interface, without wrapping it.

    Args:
        env_config: The environment's source and options.
        spec_directory: The directory against which references are resolved.
        vector_index: The environment's index among the trial's training environments.

    Raises:
        TuneError: If the source does not exist, or a package that it needs is not installed.
    """
    options = EnvContext(deepcopy(env_config.config))
    options.vector_index = vector_index
    try:
        return _create_from_source(env_config.source, options, spec_directory)
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package in _INSTALL_COMMANDS and not find_spec(package):
            raise _make_missing_package_error(env_config.name, package) from None
        raise TuneError(f"env {env_config.name}: {error}") from error
    except gymnasium.error.Error as error:  # From a function that calls `gymnasium.make`.
        raise TuneError(f"env {env_config.name} cannot be created: {error}") from error


def is_gymnasium_id(source: Any) -> bool:
    """Return whether `create_env` passes `source` to `gymnasium.make`."""
    if not isinstance(source, str) or source in registry.environments:
        return False
    return source in gymnasium.registry or not is_reference(_convert_to_reference(source))


def _convert_to_reference(source: str) -> str:
    if ":" in source:
        return source
    return ":".join(source.rsplit(".", 1))


def _create_from_source(source: Any, options: EnvContext, spec_directory: str) -> Any:
    if not isinstance(source, str):
        return _call_creator(source, options)
    if source in registry.environments:
        return registry.environments[source](options)
    if source in gymnasium.registry:
        return _make_by_id(source, options)
    if _PETTINGZOO_ID.fullmatch(source):
        return _make_pettingzoo_env(source, options)
    if source.startswith(_OLD_EXAMPLES_PACKAGE):
        raise RetiredEnvError(source, source.replace(_OLD_EXAMPLES_PACKAGE, _EXAMPLES_PACKAGE))

    if spec_directory not in sys.path:
        sys.path.append(spec_directory)  # For `module:Name-v0` and `module.Class`.
    if is_gymnasium_id(source):
        _import_registering_module(source)
        return _make_by_id(resolve_deterministic_id(source), options)
    return _call_creator(_load_creator(source, spec_directory), options)


def _load_creator(source: str, spec_directory: str) -> Any:
    reference = _convert_to_reference(source)
    module, _, name = reference.rpartition(":")
    if not module.endswith(".py"):
        package = module.partition(".")[0]
        if package in _INSTALL_COMMANDS and not find_spec(package):
            raise _make_missing_package_error(repr(source), package)
        if not find_spec(package):
            raise TuneError(f"env {source!r}: there is no module {module} to import")
        is_package = hasattr(import_module(module), "__path__")
        if is_package and not hasattr(sys.modules[module], name) and find_spec(f"{module}.{name}"):
            import_module(f"{module}.{name}")
    creator = load_reference(reference, spec_directory)
    if not isinstance(creator, ModuleType):
        return creator
    for function_name in ("parallel_env", "env"):  # PettingZoo's convention for a game's module.
        if hasattr(creator, function_name):
            return getattr(creator, function_name)
    raise TuneError(f"env {source!r} is a module with neither parallel_env nor env")


def _import_registering_module(env_id: str) -> None:
    for pattern, module in _REGISTERING_MODULES:
        if re.search(pattern, env_id):
            import_module(module)
            return
    if find_spec("ale_py"):  # Ids such as Pong-v4 have no distinctive form.
        import_module("ale_py")


def _make_missing_package_error(env_name: str, package: str) -> TuneError:
    return TuneError(
        f"env {env_name} needs {package}, which is not installed. Run: {_INSTALL_COMMANDS[package]}"
    )


def _make_pettingzoo_env(env_id: str, options: EnvContext) -> Any:
    import pettingzoo
    from pettingzoo.env_registry.exceptions import PettingZooRegistryError

    is_parallel = env_id.replace("_v", "-v") in pettingzoo.parallel_registry
    try:
        return pettingzoo.make("parallel" if is_parallel else "aec", env_id, **options)
    except PettingZooRegistryError as error:
        raise TuneError(f"env {env_id!r} cannot be created: {error}") from None
    except TypeError as error:
        if not options:
            raise
        raise TuneError(f"env_config is not valid for env {env_id!r}: {error}") from None


def _call_creator(creator: Callable[..., Any], options: EnvContext) -> Any:
    """Pass `options` as one dict, as RLlib does, or as keyword arguments, as Gymnasium does."""
    signature = get_signature(creator)
    parameters = list(signature.parameters.values())
    is_first_positional = bool(parameters) and parameters[0].kind <= Parameter.POSITIONAL_OR_KEYWORD
    if is_first_positional and parameters[0].name.endswith(_CONFIG_PARAMETER_SUFFIXES):
        return creator(options)
    try:
        signature.bind(**options)
    except TypeError as error:
        has_one_parameter = is_first_positional and len(parameters) == 1
        if has_one_parameter and parameters[0].default in (None, Parameter.empty):
            return creator(options)
        unknown_keys = [key for key in options if key not in signature.parameters]
        hint = ""
        if unknown_keys:
            hint = format_name_suggestion(str(unknown_keys[0]), signature.parameters)
        raise TuneError(
            f"env_config is not valid for {describe_object(creator)}: {error}.{hint}"
        ) from None
    return creator(**options)


def _make_by_id(env_id: str, options: EnvContext) -> Any:
    try:
        return gymnasium.make(env_id, **options)
    except (gymnasium.error.Error, ImportError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name in _INSTALL_COMMANDS:
            raise _make_missing_package_error(repr(env_id), error.name) from None
        raise _convert_make_error(env_id, error) from None
    except TypeError as error:
        if not options:
            raise
        raise TuneError(f"env_config is not valid for env {env_id!r}: {error}") from None


def _convert_make_error(env_id: str, error: Exception) -> TuneError:
    try:
        namespace, name, version = parse_env_id(env_id.rpartition(":")[2])
    except gymnasium.error.Error:
        namespace = None
        name = env_id
        version = None
    latest_version = find_highest_version(namespace, name)
    if latest_version is None:
        if isinstance(error, ImportError):
            return TuneError(f"env {env_id!r}: {error}")
        hint = format_name_suggestion(env_id, [*gymnasium.registry, *registry.environments])
        return TuneError(
            f"there is no env {env_id!r}.{hint} Use a Gymnasium id, package:Id if a package "
            "registers it, file.py:Class, or a name from register_env."
        )
    if version is not None and version < latest_version:
        return RetiredEnvError(env_id, get_env_id(namespace, name, latest_version))
    return TuneError(f"env {env_id!r} cannot be created: {error}")
