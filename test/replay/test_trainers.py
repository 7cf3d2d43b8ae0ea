"""`capture` inside Lightning with torchmetrics, GraphGym and DistributedDataParallel."""

import warnings

import pytest
import torch
from replay_samples import WIDTH, molecule, replayed_parts
from samples import ROOT, run_python
from torch.nn import functional
from torch_geometric.loader import DataLoader

from replay.programs import Network, compare

BOTH = ["forward", "backward"]


def fit(module, device, *loaders):
    import lightning

    trainer = lightning.Trainer(
        accelerator=device,
        devices=1,
        precision="64-true",
        max_epochs=2,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")
        trainer.fit(module, *loaders)
    return {name: float(value) for name, value in trainer.callback_metrics.items()}


def molecules(count):
    graphs = [molecule(5 + at * 7 % 11, torch.float64) for at in range(count)]
    return DataLoader(graphs, 4)


@pytest.mark.usefixtures("replaying")
def test_lightning_with_torchmetrics(device):
    lightning, torchmetrics = map(pytest.importorskip, ("lightning", "torchmetrics"))

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.save_hyperparameters({"scale": 2.0})
            self.network = Network()
            self.trained, self.validated = (
                torchmetrics.Accuracy("multiclass", num_classes=2) for _ in range(2)
            )

        def forward(self, batch):
            return self.network(batch) * self.hparams.scale

        def training_step(self, batch, index):
            scores = self(batch)
            loss = functional.cross_entropy(scores, batch.y) * min(1, (self.global_step + 1) / 8)
            self.trained(scores, batch.y)
            self.log_dict({"loss": loss, "trained": self.trained}, on_epoch=True, batch_size=4)
            return loss

        def validation_step(self, batch, index):
            self.validated(self(batch), batch.y)
            self.log("validated", self.validated, batch_size=4)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 2**-7, eps=1e-3)

    def program(script):
        script.model = script.capture(Classifier())
        return fit(script.model, device, molecules(40), molecules(24))

    parts = replayed_parts(*compare(program, device).captured)
    assert parts == {"(model)": BOTH}


@pytest.mark.usefixtures("replaying")
@pytest.mark.parametrize("layer", ["gcnconv", "ginconv", "generalconv"])
def test_graphgym(layer, device):
    pytest.importorskip("lightning"), pytest.importorskip("yacs")
    from torch_geometric import graphgym

    def program(script):
        graphgym.set_cfg(settings := graphgym.cfg)
        settings.accelerator, settings.dataset.task, settings.gnn.head = device, "graph", "graph"
        settings.gnn.update(layer_type=layer, layers_pre_mp=1, layers_mp=2, layers_post_mp=2)
        settings.gnn.update(dim_inner=6, stage_type="skipsum")
        settings.optim.update(optimizer="sgd", base_lr=2**-7)
        script.model = script.capture(graphgym.create_model(dim_in=WIDTH, dim_out=3).double())
        return fit(script.model, device, molecules(40), molecules(24))

    assert replayed_parts(*compare(program, device).captured) == {"(model)": BOTH}


@pytest.mark.slow
def test_distributed_data_parallel(device, tmp_path):
    """The model is captured inside its wrapper, or the step around it."""
    (tmp_path / "ranks.py").write_text(f"""
from replay.programs import *
from replay_samples import replayed_parts, replaying_on
from torch import distributed

def train(rank):
    def program(script, captures):
        model = script.capture(script.model) if captures == "model" else script.model
        shared = nn.parallel.DistributedDataParallel(model)
        step = lambda batch: script.update(functional.cross_entropy(shared(batch), batch.y))
        step = script.capture(step) if captures == "step" else step
        return [step(batch) for batch in script.data[rank::2] * 2]

    distributed.init_process_group("gloo", "file://{tmp_path}/store", rank=rank, world_size=2)
    with replaying_on({device!r}):
        for captures in ("model", "step"):
            (captured,) = compare(lambda script: program(script, captures), {device!r}).captured
            assert {BOTH} in replayed_parts(captured).values(), fused_ops.explain(captured)
    distributed.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.spawn(train, nprocs=2)
    print("done")
""")
    command = f"import runpy; runpy.run_path({str(tmp_path / 'ranks.py')!r}, run_name='__main__')"
    assert run_python(command, cwd=ROOT / "test", GLOO_SOCKET_IFNAME="lo").stdout.endswith("done\n")
