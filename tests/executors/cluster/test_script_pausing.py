import json

import pytest

pytestmark = pytest.mark.slow

SCRIPT = """
    import json, pathlib, sys, time
    model = json.loads(pathlib.Path(sys.argv[3]).read_text()) if sys.argv[3:] else []
    while True:
        time.sleep(0.05)
        model.append(float(sys.argv[2]))
        print(json.dumps({"score": sum(model), "epoch": len(model), "first": model[0]}))
        pathlib.Path(sys.argv[1], f"epoch_{len(model)}.pt").write_text(json.dumps(model))
"""


def test_pbt_copies_script_checkpoint_between_nodes(project, cluster):
    cluster.set_nodes(a={"num_cpus": 1}, b={"num_cpus": 1})
    project.write("t.py", SCRIPT)
    scheduler = {"type": "pbt", "perturbation_interval": 2, "time_attr": "training_iteration"}
    scheduler |= {"synch": True, "quantile_fraction": 0.5, "hyperparam_mutations": {"x": [1, 10]}}
    spec = {
        "command": "python t.py {checkpoint_dir} {x}",
        "resume_args": "{latest_checkpoint}",
        "config": {"x": {"grid_search": [1, 10]}},
        "metric": "score",
        "mode": "max",
        "scheduler": scheduler,
        "stop": {"training_iteration": 4},
    }
    project.write("spec.yaml", json.dumps(spec))
    project.run_cli("run", "spec.yaml", "--ray-address", cluster.address)
    trials = project.read_results()
    assert [row["first"] for row in trials[0]] == [1, 1, 10, 10]
    for rows in trials:
        assert [row["epoch"] for row in rows] == [1, 2, 3, 4]
