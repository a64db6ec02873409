"""Drives an executor directly, in place of the runner."""

import itertools
import os
import textwrap
from collections import Counter

from tunecli.executors.base import NodesChanged
from tunecli.model.commands import (
    Exited,
    Launch,
    Note,
    Placement,
    TrialDirective,
)
from tunecli.model.decisions import Action
from tunecli.model.events import Reported, Saved
from tunecli.model.plan import TrialSettings
from tunecli.model.trial import Point, Trial
from tunecli.trainable.base import SpecReview
from tunecli.worker.protocol import Job

#: Written to train.py in each job's spec directory.
CODE = """
    import os, signal, subprocess, sys, time
    import tunecli

    calls = []

    def count(config):
        calls.append(1)
        print("counting")
        for number in range(config.get("to", 10**9)):
            yield {"number": number, "calls": len(calls), "cwd": os.listdir()}

    def execute(config):
        exec(config["do"], globals())

    class Sum(tunecli.Trainable):
        def setup(self, config):
            self.total = 0

        def step(self):
            self.total += self.config["add"]
            return {"total": self.total}

        def save_checkpoint(self, directory):
            os.mkdir(os.path.join(directory, "empty"))
            with open(os.path.join(directory, "total"), "w") as file:
                file.write(str(self.total).ljust(self.config.get("bytes", 0)))

        def load_checkpoint(self, directory):
            assert os.listdir(os.path.join(directory, "empty")) == []
            with open(os.path.join(directory, "total")) as file:
                self.total = int(file.read().strip())

        def reset_config(self, config):
            return True
"""
JOB_NUMBERS = itertools.count()


class ExecutorHarness:
    """Sends the runner's commands for one job, and reads the executor's messages."""

    def __init__(self, executor, path):
        self.executor = executor
        self.code_directory = path / "code"
        self.experiment_directory = path / "results"
        self.code_directory.mkdir()
        (self.code_directory / "train.py").write_text(textwrap.dedent(CODE))
        self.job = Job(
            name=f"job{next(JOB_NUMBERS)}",
            spec_dir=str(self.code_directory),
            log_files=("output.log", "output.log"),
        )
        self._unread_messages = []
        self._attempt_counts = Counter()
        self._lock = None

    def prepare_job(self, run, **settings):
        self.settings = TrialSettings(run=run, resources={"cpu": 1}, **settings)
        review = SpecReview([], [], self.settings, str(self.code_directory))
        return self.executor.prepare_job(self.job, review)

    def launch_trial(self, index, config, wait_at=(), restore=(), node=None):
        self.get_trial_directory(index).mkdir(parents=True, exist_ok=True)
        if not self._lock:
            self._lock = os.open(self.experiment_directory, os.O_RDONLY)
            self.executor.open_job(self.job, str(self.experiment_directory), self._lock)
        self._attempt_counts[index] += 1
        trial = Trial(
            index=index,
            repeat=0,
            seed=index,
            config=config,
            attempt=self._attempt_counts[index],
            name=f"t{index}",
            directory_name=f"t{index}",
            point=Point("", config),
        )
        if node is None:
            [node] = self.executor.get_nodes()
        self.send_command(Launch(trial, self.settings, Placement(node), wait_at, restore))

    def get_trial_directory(self, index):
        return self.experiment_directory / f"t{index}"

    def send_command(self, command):
        self.executor.send_command(self.job, command)

    def read_message(self, index=0):
        while True:
            for message in self._unread_messages:
                if not isinstance(message, Note) and message.trial == index:
                    self._unread_messages.remove(message)
                    return message
            for job_name, message in self.executor.wait_for_messages(None):
                if not isinstance(message, NodesChanged):
                    assert job_name == self.job.name
                    self._unread_messages.append(message)

    def read_until_blocked_or_exited(self, index=0):
        messages = []
        while True:
            message = self.read_message(index)
            messages.append(message)
            if not isinstance(message, Saved | Reported) or getattr(message, "waiting", False):
                return messages

    def stop_trial(self, index=0, **directive_fields):
        """Return the trial's messages between the directive and its successful exited."""
        self.send_command(TrialDirective(index, Action.STOP, **directive_fields))
        *messages, exited = self.read_until_blocked_or_exited(index)
        assert isinstance(exited, Exited) and exited.failure is None
        return messages
