"""The built-in searchers. An entry here defines a spec type name and a package export."""

from tunecli.plugins import Catalog
from tunecli.searchers.base import Searcher

BUILT_IN = {
    "random": "tunecli.searchers.random_search:RandomSearch",
    "genetic": "tunecli.searchers.genetic:GeneticSearch",
    "tpe": "tunecli.searchers.optuna_search:TPESearch",
    "gp": "tunecli.searchers.gp:GPSearch",
    "cmaes": "tunecli.searchers.optuna_search:CmaEsSearch",
    "nsga2": "tunecli.searchers.optuna_search:NSGA2Search",
    "qmc": "tunecli.searchers.qmc:QMCSearch",
    "auto": "tunecli.searchers.auto.search:AutoSearch",
}

CATALOG = Catalog(
    "search_alg",
    Searcher,
    BUILT_IN,
    ray_methods=("on_trial_complete", "on_trial_result"),
    replacement_hint="observe and suggest instead: see docs/searchers.md",
)
build_searcher = CATALOG.build_plugin
