"""Reads recorded data for BC, MARWIL, CQL and IQL without Ray Data, which needs a Ray instance."""

import glob
import json
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from ray.rllib.env import INPUT_ENV_SPACES
from ray.rllib.offline.offline_data import OfflineData
from ray.rllib.offline.offline_prelearner import OfflinePreLearner
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch
from ray.rllib.utils import unflatten_dict
from ray.rllib.utils.torch_utils import convert_to_torch_tensor

from tunecli.model.errors import TuneError

_SUFFIXES = (".parquet", ".json", ".jsonl")
#: How many rows are converted for each update, if a row is an episode or a `SampleBatch`.
_EPISODE_ROWS_PER_UPDATE = 16


def find_files(paths: Any, spec_directory: str) -> list[str]:
    """Return the data files in `paths`: files, directories or globs, from `spec_directory`.

    Raises:
        TuneError: If one of `paths` has no Parquet or JSON file.
    """
    files = []
    for path in paths if isinstance(paths, list | tuple) else [paths]:
        local_path = os.path.expanduser(str(path).removeprefix("local://"))
        pattern = os.path.join(glob.escape(spec_directory), local_path)
        matches = glob.glob(pattern) + glob.glob(os.path.join(pattern, "**"), recursive=True)
        data_files = {name for name in matches if name.endswith(_SUFFIXES) and os.path.isfile(name)}
        if not data_files:
            raise TuneError(f"input {path!r} has no local Parquet or JSON file of recorded data")
        files += sorted(data_files)
    return files


def detect_layout(path: str) -> dict[str, bool]:
    """Return the arguments of `AlgorithmConfig.offline_data` that describe the rows in `path`."""
    try:
        first_row = next(_iterate_rows(path))
    except (StopIteration, ValueError, OSError) as error:
        raise TuneError(f"input file {path} is empty or damaged: {error}") from None
    return {
        "input_read_episodes": "item" in first_row,
        "input_read_sample_batches": first_row.get("type") == "SampleBatch",
    }


class LocalOfflineData(OfflineData):  # type: ignore[misc]
    """Replaces RLlib's `OfflineData` for `config`. It holds all rows in memory.

    RLlib's `OfflinePreLearner` converts random rows to each training batch.
    """

    # RLlib sets these after construction.
    spaces: dict[str, Any]
    module_spec: Any
    learner_handles: list[Any]

    def __init__(self, config: Any) -> None:
        # The base class's constructor would start Ray.
        self.iter_batches_kwargs: dict[str, Any] = {}
        self._config = config
        self._rows = [row for path in config.input_ for row in _iterate_rows(path)]
        self._prelearner: Any = None

    def sample(self, num_samples: int, return_iterator: bool = False, **_: Any) -> Any:
        """Return a batch of `num_samples` steps or, with `return_iterator`, a list of iterators."""
        if return_iterator or self._config.algo_class.__name__ == "CQL":  # CQL takes no batch.
            return [self]
        batches = unflatten_dict(self._draw_batch(num_samples))
        policy_batches = {policy: SampleBatch(batch) for policy, batch in batches.items()}
        return MultiAgentBatch(policy_batches, env_steps=num_samples)

    def iter_torch_batches(self, *, batch_size: int, device: Any, **_: Any) -> Iterator[Any]:
        """Yield batches of `batch_size` steps on `device` without end, as a `DataIterator` does."""
        while True:
            yield convert_to_torch_tensor(self._draw_batch(batch_size), device=device)

    def _draw_batch(self, step_count: int) -> Any:
        config = self._config
        if self._prelearner is None:
            prelearner_class = config.prelearner_class or OfflinePreLearner
            self._prelearner = prelearner_class(
                config=config,
                spaces=self.spaces[INPUT_ENV_SPACES],
                module_spec=self.module_spec,
                module_state=self.learner_handles[0].module.get_state(),
            )
        row_count = step_count
        if config.input_read_episodes or config.input_read_sample_batches:
            row_count = config.input_read_batch_size or _EPISODE_ROWS_PER_UPDATE
        rows = [self._rows[index] for index in np.random.randint(len(self._rows), size=row_count)]
        columns = {name: [_convert_value(row[name]) for row in rows] for name in rows[0]}
        return self._prelearner(columns)


def _iterate_rows(path: str) -> Iterator[dict[str, Any]]:
    if not path.endswith(".parquet"):
        with open(path, encoding="utf-8") as file:
            yield from (json.loads(line) for line in file if line.strip())
        return
    import pyarrow.parquet
    import ray.data  # noqa: F401  It registers the column type in which Ray Data writes tensors.

    for batch in pyarrow.parquet.ParquetFile(path).iter_batches():
        yield from batch.to_pylist()


def _convert_value(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    array = np.asarray(value)
    if array.dtype == np.float64:
        return array.astype(np.float32)
    return array
