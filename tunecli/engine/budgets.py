"""Checking the budgets that end a whole experiment."""

from tunecli.engine.history import History


def find_exhausted_budget(history: History, now: float) -> str | None:
    """Return the name of a budget that the experiment in `history` has used up by `now`."""
    time_budget_s = history.plan.time_budget_s
    # The tolerance covers rounding in the deadline from `Engine.get_next_deadline`.
    if time_budget_s is not None and history.state.get_elapsed_s(now) >= time_budget_s - 1e-6:
        return "time_budget_s"
    iteration_budget = history.plan.iteration_budget
    if iteration_budget is not None and history.state.iteration_count >= iteration_budget:
        return "iteration_budget"
    if history.stop_rule_evaluator.stop_all:
        return "stop_all"
    return None
