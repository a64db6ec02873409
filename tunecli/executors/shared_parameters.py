"""Computing the values of a spec's `with_parameters`, once for each runner."""

import os
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager, redirect_stdout
from typing import Any

from tunecli import registry
from tunecli.model.errors import TuneError
from tunecli.trainable.failures import build_failure
from tunecli.worker.protocol import Job


def load_shared_parameters(job: Job) -> dict[str, Any]:
    """Return the keyword arguments that `with_parameters` gives the trainable of `job`.

    Raises:
        TuneError: A function cannot be imported, or raises.
    """
    parameters = job.shared_parameters
    if parameters is None:
        return {}
    for name, loader in parameters.loaders.items():
        if name in parameters.values:
            continue
        try:
            with _enter_job_environment(job):
                if isinstance(loader, str):
                    loader = registry.load_reference(loader, job.spec_dir)
                with _seed_generators():
                    parameters.values[name] = loader()
        except (Exception, SystemExit) as error:
            failure = build_failure(error, job.spec_dir, job.redact_text)
            message = f"with_parameters.{name} cannot be computed\n{failure.details.rstrip()}"
            raise TuneError(message) from None
    return parameters.values


@contextmanager
def _enter_job_environment(job: Job) -> Iterator[None]:
    """Apply `env_vars` and `working_dir`. Standard output is reserved for the run's summary."""
    original_values = {name: os.environ.get(name) for name in job.env_vars}
    os.environ.update(job.env_vars)
    try:
        with chdir(job.working_dir or job.spec_dir), redirect_stdout(sys.stderr):
            yield
    finally:
        for name, value in original_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def _seed_generators() -> Iterator[None]:
    """Seed the global generators with 0, so that a resume computes the same random split."""
    import numpy

    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(numpy.random.set_state, numpy.random.get_state())
        random.seed(0)
        numpy.random.seed(0)
        torch = sys.modules.get("torch")
        if torch:
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.manual_seed(0)
        yield
