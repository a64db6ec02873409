"""The entry point of the processes that `ranks.build_rank_command` describes."""

import sys
from types import GeneratorType
from typing import Any

from tunecli.trainable import context
from tunecli.worker import loading, ranks
from tunecli.worker.function_signature import get_second_parameter
from tunecli.worker.imports import ImportWatcher


def main(path: str) -> None:
    """Call the function of the `RankTask` in the file `path`, with the trial's config and seed."""
    task = ranks.load_rank_task(path)
    job = task.config.job
    context.current = task.trial_context
    context.function_driver = ranks.RankCalls(task.checkpoint)
    watcher = ImportWatcher(job.multiprocessing_start_method)
    sys.meta_path.insert(0, watcher)
    watcher.seed_libraries(task.assignment.seed)
    function = loading.load_trainable(task.config.source, job.spec_dir)
    keywords: dict[str, Any] = {}
    parameter = get_second_parameter(function)
    if parameter == "checkpoint_dir":
        keywords[parameter] = task.checkpoint.path if task.checkpoint else None
    elif parameter == "reporter":
        keywords[parameter] = lambda **metrics: None
    returned = function(task.assignment.load_config(), **keywords)
    if isinstance(returned, GeneratorType):
        for _ in returned:
            pass
