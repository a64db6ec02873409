"""search_quality.py's methods. Each spends a budget on a task and returns its winning config."""

import random
import tempfile
from functools import partial
from pathlib import Path

from search_tasks import load_tasks

from tests.support.earlier_runs import write_ray_run
from tests.support.simulation import CLASS, NON_CHECKPOINTING_FUNCTION, Simulation
from tunecli.model.leaderboard import find_leaders
from tunecli.searchers.encoding import decode_coordinate, encode_number
from tunecli.spec.domains import Choice, parse_domain
from tunecli.spec.experiment import Experiment

#: The budget of the run that a warm start learns from, in full trainings.
EARLIER_TRAININGS = 10
#: A good or bad default is the best or worst of this many random configs.
DEFAULT_CANDIDATE_COUNT = 20


def create_simulation(task, spec, seed, workers=1, capabilities=CLASS):
    """Return the real engine for `task` on a simulated clock, where an iteration takes 1 s."""
    curves = {}

    def get_result(trial, iteration):
        if trial.index not in curves:
            curves[trial.index] = task.iterate_scores(trial.config, trial.seed)
        return {"score": next(curves[trial.index])}

    base = {"config": task.config, "metric": "score", "mode": "max"}
    spec = base | {"stop": {"training_iteration": task.length}} | spec
    return Simulation(spec, get_result, workers, capabilities, seed)


def search_with_tunecli(task, iterations, seed, workers, *, capabilities=CLASS, **spec):
    """Search `task` for `iterations`: as an iteration budget, or with `workers` > 1 as time."""
    if spec["search_alg"] in ("random", "tpe", "gp"):
        spec["num_samples"] = -1
    if "scheduler" in spec:
        spec["scheduler"] = spec["scheduler"] | {"max_t": task.length}
    if workers == 1:
        spec["iteration_budget"] = iterations
    else:
        spec["time_budget_s"] = iterations / workers
    (leader,) = find_leaders(create_simulation(task, spec, seed, workers, capabilities).run().state)
    return leader.trials[0].config


def search_warm(task, iterations, seed, workers, *, is_related):
    """Search `task` with `auto`, after a run of `auto` on the next task with the same space.

    Unless `is_related`, the earlier run saw each parameter in place of another.
    """
    siblings = [other for other in load_tasks(task.family_name) if other.config == task.config]
    source = siblings[(siblings.index(task) + 1) % len(siblings)]
    if not is_related:
        source = _ShuffledTask(source, seed)
    spec = {"search_alg": "auto", "iteration_budget": EARLIER_TRAININGS * task.length}
    earlier_run = create_simulation(source, spec, seed + 1).run()
    with tempfile.TemporaryDirectory() as directory:
        write_ray_run(Path(directory), earlier_run)
        return search_with_tunecli(
            task, iterations, seed, workers, search_alg="auto", warm_start=directory
        )


class _ShuffledTask:
    """`task`, whose parameters must be ranges, with its axes permuted and mirrored by `seed`."""

    def __init__(self, task, seed):
        self.config = task.config
        self.length = task.length
        self._task = task
        self._domains = {name: parse_domain(operator) for name, operator in task.config.items()}
        rng = random.Random(seed)
        self._source_names = rng.sample(list(task.config), len(task.config))
        self._is_mirrored = [rng.random() < 0.5 for _ in task.config]

    def iterate_scores(self, config, seed):
        shuffled = {}
        for index, (name, domain) in enumerate(self._domains.items()):
            source_name = self._source_names[index]
            coordinate = encode_number(self._domains[source_name], config[source_name])
            if self._is_mirrored[index]:
                coordinate = 1 - coordinate
            shuffled[name] = decode_coordinate(domain, coordinate)
        return self._task.iterate_scores(shuffled, seed)


def search_from_default(task, iterations, seed, workers, *, select):
    """Search `task` with `auto`, from the random config that `select` picks by its regret."""
    space = _build_space(task)
    configs = [
        next(space.iterate_points(seed + 1, sample)).config
        for sample in range(DEFAULT_CANDIDATE_COUNT)
    ]
    default = select(configs, key=task.compute_regret)
    search_alg = {"type": "auto", "points_to_evaluate": [default]}
    return search_with_tunecli(task, iterations, seed, workers, search_alg=search_alg)


def search_with_optuna(task, iterations, seed, workers, *, sampler, hyperband=False):
    """Search `task` with Optuna's loop and defaults. The winner is its best complete trial."""
    import optuna

    if workers > 1:
        return None
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(
        study_name=str(seed),  # Hyperband draws its brackets from this.
        direction="maximize",
        sampler=getattr(optuna.samplers, sampler)(seed=seed),
        pruner=optuna.pruners.HyperbandPruner(1, task.length) if hyperband else None,
    )
    space = _build_space(task)
    configs = []
    remaining_iterations = iterations

    def run_trial(trial):
        nonlocal remaining_iterations
        point = space.resolve_point(
            next(space.iterate_combinations()), "", partial(_suggest_value, trial), random.Random()
        )
        configs.append(point.config)
        scores = task.iterate_scores(point.config, seed * 1000 + trial.number)
        for iteration, score in enumerate(scores, 1):
            remaining_iterations -= 1
            if not remaining_iterations:
                study.stop()
            if iteration == task.length:
                break
            if hyperband:
                trial.report(score, iteration)
            if not remaining_iterations or (hyperband and trial.should_prune()):
                raise optuna.TrialPruned
        return score

    study.optimize(run_trial)
    return configs[study.best_trial.number]


def _build_space(task):
    return Experiment.from_json("peer", {"run": "peer", "config": task.config}).space


def _suggest_value(trial, name, domain):
    if isinstance(domain, Choice):
        return trial.suggest_categorical(name, range(len(domain.options)))
    suggest = trial.suggest_int if domain.integer else trial.suggest_float
    return suggest(name, domain.lower, domain.upper, log=domain.log)


METHODS = {
    "auto": partial(search_with_tunecli, search_alg="auto"),
    "auto-no-checkpoints": partial(
        search_with_tunecli, search_alg="auto", capabilities=NON_CHECKPOINTING_FUNCTION
    ),
    "auto-warm-related": partial(search_warm, is_related=True),
    "auto-warm-unrelated": partial(search_warm, is_related=False),
    "auto-good-default": partial(search_from_default, select=min),
    "auto-bad-default": partial(search_from_default, select=max),
    "random": partial(search_with_tunecli, search_alg="random"),
    "tpe": partial(search_with_tunecli, search_alg="tpe"),
    "tpe-asha": partial(search_with_tunecli, search_alg="tpe", scheduler={"type": "asha"}),
    "gp": partial(search_with_tunecli, search_alg="gp"),
    "optuna-tpe": partial(search_with_optuna, sampler="TPESampler"),
    "optuna-tpe-hyperband": partial(search_with_optuna, sampler="TPESampler", hyperband=True),
    "optuna-gp": partial(search_with_optuna, sampler="GPSampler"),
}
