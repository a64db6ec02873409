"""Checking a `command` against the spec before any trial starts."""

import os
import pickle
import re
from collections.abc import Iterable
from typing import Any

from tunecli.model.errors import TuneError, format_name_suggestion
from tunecli.model.keys import get_nested, normalize_key
from tunecli.model.plan import Script, TrainableCapabilities
from tunecli.trainable import script_environment
from tunecli.trainable.base import SpecReview
from tunecli.trainable.context import TrialContext
from tunecli.worker.protocol import Inspection, Job, Probe
from tunecli.worker.scripts import arguments, command_line
from tunecli.worker.scripts.program import PYTHON_NAME, CommandResolver, is_current_interpreter

#: An interpreter whose first argument is certainly a script file.
_INTERPRETER_AND_FILE = re.compile(
    r"(python[\d.]*|(ba|da|z)?sh|perl|ruby|node|Rscript|julia|lua) (-u )?(?P<file>[^-].*\.\w+)"
)
#: The number of leading arguments that identify the program, as in `python -u -m module`.
_PREFIX_LENGTH = 4


def inspect_script(script: Script, job: Job, probe: Probe) -> Inspection:
    """Return the capabilities of `script`, and notes on running the configs of `probe` in `job`.

    Raises TuneError if the command cannot start.
    """
    review: SpecReview = pickle.loads(probe.review)
    notes = check_command(script, job, review.configs)
    unused_keys = _find_unused_keys(script, review)
    if unused_keys and script.reader != "wandb":  # `wandb.config` passes every key.
        notes.append(
            f"the command does not pass {', '.join(unused_keys)}, which the spec varies. Add "
            "a placeholder or {args}, unless the script reads $TUNE_CONFIG_FILE"
        )
    if command_line.find_placeholders(script.words).isdisjoint(("trial_dir", "checkpoint_dir")):
        notes.append(
            "the command has neither {trial_dir} nor {checkpoint_dir}, so concurrent trials "
            f"can overwrite each other's files in {job.working_dir or job.spec_dir}"
        )
    capabilities = TrainableCapabilities("script", can_checkpoint=script.records_checkpoints)
    return Inspection(capabilities, tuple(dict.fromkeys(notes)))


def check_command(script: Script, job: Job, configs: Iterable[dict[Any, Any]]) -> list[str]:
    """Return notes on running `script` in `job`. Nothing is executed or written.

    Raises TuneError if the command cannot start with one of `configs`.
    """
    if script.bool_args and "{args}" not in script.words + script.resume_args:
        raise TuneError("'bool_args' applies only to {args}, which the command does not have")
    context = TrialContext(trial_dir="TRIAL", spec_dir=job.spec_dir)
    builtin_values = script_environment.get_placeholders(context) | {"port": "PORT"}
    if "latest_checkpoint" in command_line.find_placeholders(script.words):
        raise TuneError("{latest_checkpoint} belongs in resume_args: a new trial has no checkpoint")
    resume_values = builtin_values | {"latest_checkpoint": "CHECKPOINT"}
    prefixes = []
    for config in map(arguments.to_argument_value, configs):
        # Expanded only to raise its errors now.
        command_line.expand_placeholders(
            script.resume_args, config, resume_values, script.bool_args
        )
        argv = command_line.expand_placeholders(
            script.words, config, builtin_values, script.bool_args
        )
        prefixes.append(tuple(argv[:_PREFIX_LENGTH]))

    resolver = CommandResolver(job)
    notes = []
    for prefix in dict.fromkeys(prefixes):
        argv = list(prefix) or [""]
        _check_program_exists(argv, resolver, job)
        note = _describe_interpreter_mismatch(argv[0], resolver)
        if note:
            notes.append(note)
    return notes


def _check_program_exists(argv: list[str], resolver: CommandResolver, job: Job) -> None:
    """Raise TuneError if the program, script or module that `argv` names does not exist."""
    resolver.resolve_program(argv[0])
    entry = resolver.resolve_python_entry(argv)
    if entry and entry.is_module and not entry.path:
        raise TuneError(
            f"there is no module {entry.target!r} to run in {resolver.working_directory}"
        )
    file_index = 2 if argv[1:2] == ["-u"] else 1
    words = [os.path.basename(argv[0]), *argv[1 : file_index + 1]]
    match = _INTERPRETER_AND_FILE.fullmatch(" ".join(words))
    if match:
        _check_file_exists(match["file"], resolver.working_directory, job.spec_dir)


def _check_file_exists(name: str, working_directory: str, spec_dir: str) -> None:
    path = os.path.normpath(os.path.join(working_directory, name))
    if os.path.exists(path):
        return
    directory = os.path.dirname(path)
    hint = ""
    if os.path.exists(os.path.join(spec_dir, name)):
        hint = f" It is in the spec's directory, not in working_dir: write {{spec_dir}}/{name}"
    elif os.path.isdir(directory):
        hint = format_name_suggestion(os.path.basename(path), os.listdir(directory))
    raise TuneError(f"there is no script {path}.{hint}")


def _describe_interpreter_mismatch(name: str, resolver: CommandResolver) -> str | None:
    """Return a note if `name` is a bare `python` that could mean two different interpreters."""
    if not PYTHON_NAME.fullmatch(name):
        return None
    program = resolver.resolve_program(name)
    if not is_current_interpreter(program):
        return (
            f"{name!r} is {program}, not tunecli's interpreter, so each trial starts a new process "
            "without preloaded libraries"
        )
    path_program = resolver.find_on_path(name)
    if path_program and not is_current_interpreter(path_program):
        return f"{name!r} is tunecli's interpreter, {program}. For {path_program}, write that path"
    return None


def _find_unused_keys(script: Script, review: SpecReview) -> list[str]:
    """Return the keys that the spec varies and that no placeholder of `script` passes."""
    placeholders = command_line.find_placeholders(script.words)
    if not placeholders.isdisjoint((*command_line.MULTI_ARGUMENT_PLACEHOLDERS, "config_file")):
        return []
    unused_keys = []
    for key in review.varied:
        has_value = any(get_nested(config, key) is not None for config in review.configs)
        if has_value and not any(_keys_overlap(key, name) for name in placeholders):
            unused_keys.append(key)
    return unused_keys


def _keys_overlap(first: str, second: str) -> bool:
    """Return whether the two nested keys are equal, or one is an ancestor of the other."""
    first_path = normalize_key(first) + "/"
    second_path = normalize_key(second) + "/"
    return first_path.startswith(second_path) or second_path.startswith(first_path)
