import pytest

pytestmark = pytest.mark.slow

TRAIN = """
import os
import lightning as L
import torch
import tunecli as tune
from tunecli.integration.lightning import TuneReportCheckpointCallback

class Model(L.LightningModule):
    def __init__(self, offset):
        super().__init__()
        self.offset = offset
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch, index):
        return self.layer(batch).pow(2).mean()

    def validation_step(self, batch, index):
        self.log("ranks", 1.0, sync_dist=True, reduce_fx="sum")
        self.log("offset", float(self.offset), sync_dist=True)
        self.log("epoch", float(self.current_epoch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

def train(config):
    strategy = config["strategy"]
    trainer = L.Trainer(
        accelerator="cpu", devices=1 if strategy == "auto" else 2, strategy=strategy,
        max_epochs=50, logger=False, enable_checkpointing=False, enable_progress_bar=False,
        limit_val_batches=1, callbacks=[TuneReportCheckpointCallback()],
    )
    loader = torch.utils.data.DataLoader(torch.randn(4, 2))
    checkpoint = tune.get_checkpoint()
    path = checkpoint and os.path.join(checkpoint, "checkpoint")
    trainer.fit(Model(config["offset"]), loader, loader, ckpt_path=path)
    return {"fitted": 1}
"""


def test_callback_resumes_with_ddp(project):
    project.write("train.py", TRAIN)
    project.write("spec.yaml", "{run: 'train.py:train', config: {strategy: ddp, offset: 7}}")
    project.run_cli("run", "spec.yaml", "--set", "stop.training_iteration=2")
    project.run_cli("resume", "tune_results/spec", "--set", "stop.training_iteration=3")
    [results] = project.read_results()
    assert [result["epoch"] for result in results] == [0, 1, 2, 2]
    assert results[-1]["fitted"] == 1
    assert {(result["ranks"], result["offset"]) for result in results} == {(2, 7)}
    assert not project.list_processes()


def test_pruning_ends_every_rank_of_ddp_spawn(project):
    project.write("train.py", TRAIN)
    variants = "{first: {strategy: auto, offset: 1}, second: {strategy: ddp_spawn, offset: 2}}"
    project.write(
        "spec.yaml",
        f"{{run: 'train.py:train', variants: {variants}, metric: offset, mode: min, "
        "scheduler: {type: asha, max_t: 2}}",
    )
    project.run_cli("run", "spec.yaml", "-j", 1)
    completed, [pruned] = project.read_results()
    assert completed[-1]["training_iteration"] == 2
    assert (pruned["ranks"], pruned["offset"]) == (2, 2)
    assert not project.list_processes()
