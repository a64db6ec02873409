import math

import pytest

from tests.support.search_jobs import compute_distance, get_configs, run_until, simulate_search
from tunecli.model.errors import TuneError
from tunecli.model.events import Created, Finished

GENES = {name: {"uniform": [0, 1]} for name in "abcdef"}


def sum_genes(trial, _):
    return {"loss": sum(trial.config.values())}


def simulate_second_generation(**options):
    searcher = {"type": "genetic", "population_size": 12, "population_decay": 1, **options}
    configs = [
        list(config.values())
        for config in get_configs(simulate_search(searcher, sum_genes, GENES).run())
    ]
    return configs[12:14], configs[14:]


def test_genetic_defaults_give_generations_of_ten_and_nine():
    assert len(get_configs(simulate_search("genetic").run())) == 19


def test_genetic_generations_shrink_to_three_within_num_samples():
    options = {"type": "genetic", "max_generation": 5, "population_decay": 0.5}
    assert simulate_search(options).state.planned_trial_count == 10 + 5 + 3 + 3 + 3
    assert len(get_configs(simulate_search(options, num_samples=12).run())) == 12
    assert (
        simulate_search(options | {"max_generation": 10**9}).state.planned_trial_count
        == 3 * 10**9 + 9
    )


def test_genetic_reruns_best_after_generation_ends():
    simulation = simulate_search("genetic", simulation_options={"workers": 16}).run()
    event_types = [
        type(event) for event in simulation.journal if isinstance(event, Created | Finished)
    ]
    assert event_types[:21] == [Created] * 10 + [Finished] * 10 + [Created]
    assert (
        get_configs(simulation)[10:12]
        == sorted(get_configs(simulation)[:10], key=compute_distance)[:2]
    )


def test_genetic_fitness_is_best_reported_value():
    def train(trial, iteration):
        return {
            "loss": -100 if (trial.index, iteration) == (4, 1) else compute_distance(trial.config)
        }

    configs = get_configs(simulate_search("genetic", train, iterations=2).run())
    assert configs[10] == configs[4]


def test_genetic_excludes_failed_and_nan_parents():
    def train(trial, iteration):
        return {"loss": math.nan if (trial.index, iteration) == (0, 2) else trial.index}

    simulation = simulate_search("genetic", train, iterations=2)
    run_until(
        simulation,
        lambda simulation: len(simulation.state.trials) == 2 and simulation.state.trials[1].rows,
    ).fail_trial(1)
    assert get_configs(simulation.run())[10:12] == get_configs(simulation)[2:4]


def compare_genes(child, parent):
    return [gene != child_gene for gene, child_gene in zip(parent, child, strict=True)]


def test_genetic_selection_takes_one_gene_from_other_parent():
    parents, children = simulate_second_generation(selection_bound=1, crossover_bound=0)
    assert all(
        gene in pair for child in children for gene, *pair in zip(child, *parents, strict=True)
    )
    assert {min(sum(compare_genes(child, parent)) for parent in parents) for child in children} - {
        0
    } == {1}


def test_genetic_crossover_has_one_point():
    (first, second), children = simulate_second_generation(selection_bound=0, crossover_bound=1)
    crossovers = [
        head[:index] + tail[index:]
        for head, tail in ((first, second), (second, first))
        for index in range(2, 7)
    ]
    assert all(child in crossovers for child in children)
    assert any(child not in (first, second) for child in children)


def test_genetic_mutation_resamples_one_gene():
    parents, children = simulate_second_generation(selection_bound=0, crossover_bound=0)
    assert {min(sum(compare_genes(child, parent)) for parent in parents) for child in children} == {
        1
    }


def test_genetic_reward_attr_sets_objective():
    simulation = simulate_search("random", lambda trial, _: {"reward": trial.config["x"]})
    del simulation.spec["metric"], simulation.spec["mode"]
    simulation.spec["search_alg"] = {"type": "genetic", "reward_attr": "reward"}
    simulation.kill_and_resume(kept_event_count=0)
    configs = [config["x"] for config in get_configs(simulation.run())]
    assert configs[10] == max(configs[:10])


def test_genetic_rejects_invalid_options():
    with pytest.raises(TuneError, match=r"selection_bound.*0\.8 \+ 0\.4"):
        simulate_search({"type": "genetic", "selection_bound": 0.8})
    with pytest.raises(TuneError, match="one metric"):
        simulate_search("genetic", metric=["a", "b"], mode=["min", "max"])


@pytest.mark.parametrize(
    "options", [{"reward_attr": "loss"}, {"reward_attr": "gain", "metric": "loss"}]
)
def test_genetic_warns_of_contradicting_reward_attr(options):
    [warning] = simulate_search(
        {"type": "genetic", **options}, num_samples=20
    ).engine.history.searcher.get_ignored_option_warnings()
    assert "reward_attr" in warning and "min of 'loss'" in warning
