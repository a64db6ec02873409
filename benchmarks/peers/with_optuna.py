"""Optuna's documented multi-process set-up, with a journal file.

    WORKLOAD TRIALS RESULTS [final | SAMPLER NAMES]

With `final` it stores only each trial's last value. Each letter of NAMES is a searched value.
"""

import multiprocessing
import sys

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage

train = __import__(sys.argv[1]).train
trials, results = map(int, sys.argv[2:4])
sampler, names = sys.argv[4:] if len(sys.argv) == 6 else ("RandomSampler", "x")
optuna.logging.set_verbosity(optuna.logging.WARNING)


def run_trial(trial):
    config = {name: trial.suggest_float(name, 0, 1) for name in names}
    for step, result in enumerate(train(config | {"results": results})):
        if "final" not in sys.argv:
            trial.report(result["score"], step)
    return result["score"]


def run_worker(count):
    optuna.create_study(
        study_name="study",
        storage=JournalStorage(JournalFileBackend("journal.log")),
        sampler=getattr(optuna.samplers, sampler)(),
        load_if_exists=True,
    ).optimize(run_trial, n_trials=count)


with multiprocessing.get_context("fork").Pool(2) as pool:
    pool.map(run_worker, [trials // 2] * 2, chunksize=1)
