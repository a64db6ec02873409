from tests.support.simulation import Simulation
from tunecli.display.rendering import render_table
from tunecli.display.status_table import StatusTable

ENVS = ["BreakoutNoFrameskip-v4", "SpaceInvadersNoFrameskip-v4"]


def test_table_has_view_by_config_and_full_task_names_at_80_columns():
    config = {"env": {"grid_search": ENVS}, "lr": {"grid_search": [1, 2]}}
    config |= {f"a_parameter_{index}": {"uniform": [0, 1]} for index in range(13)}
    spec = {"config": config, "repeats": 3, "metric": "episode_return", "mode": "max"}

    def train(trial, _):
        return {"episode_return": 100 * trial.config["lr"] + trial.repeat, "done": True}

    table = StatusTable("s", Simulation(spec, train).run().state)
    lines = [line.plain.rstrip() for line in render_table(table, 20, 80, ascii_only=True)]
    assert max(map(len, lines)) <= 80
    config_rows = [line.split() for line in lines if "3/3" in line]
    assert [row[0] for row in config_rows] == [mark + env for env in ENVS for mark in ("*", "")]
    assert all(mean in row for mean, row in zip(["201", "101"] * 2, config_rows, strict=True))
    assert {line.split()[2] for line in lines if "TERMINATED" in line} == set(ENVS)
