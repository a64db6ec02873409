import pytest

pytestmark = pytest.mark.slow

BOOSTING = """
import lightgbm, numpy as np, xgboost
from tunecli.integration.lightgbm import TuneReportCheckpointCallback as LightGBMCallback
from tunecli.integration.xgboost import TuneReportCheckpointCallback as XGBoostCallback

X = np.random.default_rng(0).normal(size=(200, 3))

def train(config):
    rounds = config["rounds"]
    if config["library"] == "xgboost":
        data = xgboost.DMatrix(X, X[:, 0])
        callback = XGBoostCallback({"error": "eval-rmse"}, frequency=2)
        xgboost.train({}, data, rounds, evals=[(data, "eval")], callbacks=[callback])
    else:
        data = lightgbm.Dataset(X, X[:, 0])
        callback = LightGBMCallback({"error": "eval-l2"}, frequency=2)
        lightgbm.train({}, data, rounds, [data], ["eval"], callbacks=[callback])

def stop_early(config):
    data = lightgbm.Dataset(X, X[:, 0])
    noise = lightgbm.Dataset(X, X[:, 1])
    callbacks = [LightGBMCallback(), lightgbm.early_stopping(2)]
    lightgbm.train({}, data, 50, [noise], callbacks=callbacks)
"""
KERAS = """
import os
import keras, numpy as np
import tunecli as tune
from tunecli.integration.keras import TuneReportCheckpointCallback

def train(config):
    checkpoint = tune.get_checkpoint()
    if checkpoint:
        model = keras.models.load_model(os.path.join(checkpoint, "model.keras"))
    else:
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
    callback = TuneReportCheckpointCallback("loss")
    model.fit(np.ones((4, 2)), np.ones(4), epochs=50, verbose=0, callbacks=[callback])
    return {"update_count": int(model.optimizer.iterations)}
"""
TRANSFORMERS = """
import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments
import tunecli as tune
from tunecli.integration.transformers import TuneReportCheckpointCallback

def train(config):
    model = BertForSequenceClassification(
        BertConfig(vocab_size=8, hidden_size=4, num_hidden_layers=1, num_attention_heads=1)
    )
    data = [{"input_ids": torch.tensor([1, 2]), "labels": 0}] * 4
    arguments = TrainingArguments(
        "output", eval_strategy="epoch", save_strategy="epoch", num_train_epochs=50,
        logging_steps=1, per_device_train_batch_size=2, report_to=[], use_cpu=True,
    )
    callbacks = [TuneReportCheckpointCallback()]
    trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data, callbacks=callbacks)
    checkpoint = tune.get_checkpoint()
    trainer.train(resume_from_checkpoint=checkpoint and checkpoint.path)
    return {"update_count": trainer.state.global_step // 2}
"""


def test_boosting_callbacks_save_periodic_and_final_models(project):
    from tunecli.integration import lightgbm, xgboost

    project.write("train.py", BOOSTING)
    config = "{library: {grid_search: [xgboost, lightgbm]}, rounds: {grid_search: [3, 50]}}"
    project.write(
        "spec.yaml", f"{{run: 'train.py:train', config: {config}, stop: {{training_iteration: 5}}}}"
    )
    project.run_cli("run", "spec.yaml")
    assert [len(results) for results in project.read_results()] == [3, 3, 5, 5]
    round_counts = []
    for index, directory in enumerate(project.list_trial_directories()):
        paths = sorted(directory.glob("checkpoint_*"))
        if index % 2:
            models = map(lightgbm.TuneReportCheckpointCallback.get_model, paths)
            round_counts.append([model.num_trees() for model in models])
        else:
            models = map(xgboost.TuneReportCheckpointCallback.get_model, paths)
            round_counts.append([model.num_boosted_rounds() for model in models])
    assert round_counts == [[2, 3], [2, 3], [2, 4, 5], [2, 4, 5]]


def test_lightgbm_callback_saves_model_after_early_stopping(project):
    project.write("train.py", BOOSTING)
    project.write("spec.yaml", "run: train.py:stop_early")
    project.run_cli("run", "spec.yaml")
    assert len(project.read_results()[0]) < 50
    assert len(list(project.list_trial_directories()[0].glob("checkpoint_*/model.txt"))) == 1


@pytest.mark.parametrize("source", [KERAS, TRANSFORMERS], ids=["keras", "transformers"])
def test_callback_stops_training_at_stop_rule_and_resumes(project, source):
    project.write("train.py", source)
    variables = "{KERAS_BACKEND: torch, HF_HUB_OFFLINE: 1}"
    project.write("spec.yaml", f"{{run: 'train.py:train', env_vars: {variables}}}")
    project.run_cli("run", "spec.yaml", "--set", "stop.training_iteration=2")
    project.run_cli("resume", "tune_results/spec", "--set", "stop.training_iteration=3")
    [results] = project.read_results()
    assert [result["training_iteration"] for result in results] == [1, 2, 3, 3]
    assert results[-1]["update_count"] == 3
    assert "loss" in results[0]
