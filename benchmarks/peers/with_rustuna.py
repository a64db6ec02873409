"""Rustuna in one process, final values only, with a journal file: WORKLOAD TRIALS RESULTS."""

import sys

import rustuna

train = __import__(sys.argv[1]).train
trials, results = map(int, sys.argv[2:])


def run_trial(trial):
    *_, last = train({"x": trial.suggest_float("x", 0, 1), "results": results})
    return last["score"]


storage = rustuna.storages.JournalFileStorage("journal.log")
study = rustuna.create_study(storage=storage, sampler=rustuna.samplers.RandomSampler())
study.optimize(run_trial, n_trials=trials)
