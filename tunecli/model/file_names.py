"""The names of tunecli's files in an experiment directory and in a trial directory."""

import re

MANIFEST = "experiment.json"
JOURNAL = "journal.jsonl"
TRIALS_LOCK = ".lock"
HOST_LOCK = ".lock_host"
OBJECTS = "objects"
CODE = "code"
#: A request to the runner. Its reply has this name followed by the request's id.
CONTROL_REQUEST = ".request"

OUTPUT = "output.log"
CHECKPOINT_METADATA = ".tune_metadata"
PARAMS = "params.json"
RESULTS = "result.json"
PROGRESS = "progress.csv"
REWOUND = "rewound.jsonl"
ERROR = "error.txt"
EXPORTS = "export"
#: A script's `{config_file}` and `{checkpoint_dir}`.
SCRIPT_CONFIG = "trial_config.json"
SCRIPT_CHECKPOINTS = "checkpoint"
#: Holds entries that the journal does not record. An experiment directory can have one too.
QUARANTINE_DIRECTORY = ".set_aside"
CHECKPOINT_DIRECTORY_PATTERN = re.compile(r"checkpoint_\d+(_\d+)?")
#: Starts the name of a file or directory that is still being written.
PARTIAL_PREFIX = ".partial_"

_RESERVED_FILES = (PARAMS, RESULTS, PROGRESS, REWOUND, ERROR, SCRIPT_CONFIG)
_RESERVED_DIRECTORIES = (EXPORTS, SCRIPT_CHECKPOINTS, QUARANTINE_DIRECTORY)


def is_reserved_name(name: str) -> bool:
    """Return whether tunecli reserves `name` in a trial directory.

    The comparison ignores case, as some file systems do.
    """
    name = name.lower()
    if name in _RESERVED_FILES or name in _RESERVED_DIRECTORIES:
        return True
    return name.startswith(PARTIAL_PREFIX) or bool(CHECKPOINT_DIRECTORY_PATTERN.fullmatch(name))
