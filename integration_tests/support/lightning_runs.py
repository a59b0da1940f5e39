"""A small language model as a `LightningModule`, and a trainer that records what a run did."""

import importlib
import sys
import warnings

import torch
import torchmetrics
from lightning.fabric.utilities.warnings import PossibleUserWarning
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import snugfit

WORDS, ROWS, WIDTH = 1009, 503, 16
"""A batch's logits take 2 MB."""


def library(name="lightning.pytorch"):
    return importlib.import_module(name)


class Words:
    """The steps of a user's module, for either package's base class."""

    def __init__(self, width=WIDTH, layers=1):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        inner = [each for _ in range(layers) for each in (nn.Linear(width, width), nn.Tanh())]
        self.body = nn.Sequential(nn.Linear(WIDTH, width), *inner, nn.Linear(width, WIDTH))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=WORDS)
        self.losses = []

    def forward(self, ids):
        return self.head(self.body(self.embed(ids)))

    def training_step(self, batch, batch_idx):
        return self.shared_step(batch, batch_idx, "train")

    def validation_step(self, batch, batch_idx):
        self.shared_step(batch, batch_idx, "val")

    def test_step(self, batch, batch_idx):
        self.shared_step(batch, batch_idx, "test")

    def predict_step(self, batch, batch_idx):
        return self(batch[0]).logsumexp(-1)

    def shared_step(self, batch, batch_idx, stage):
        loss = F.cross_entropy(logits := self(batch[0]), batch[1])
        self.log(f"{stage}_loss", loss, on_epoch=True, sync_dist=True)
        if stage != "train":
            self.accuracy.update(logits, batch[1])
            self.log(f"{stage}_accuracy", self.accuracy)
        self.losses.append(loss.detach())
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 1e-2, eps=1e-4)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Model(Words, library().LightningModule):
    pass


class Manual(Model):
    def __init__(self, **sizes):
        super().__init__(**sizes)
        self.automatic_optimization = False

    def forward(self, ids, labels):
        return F.cross_entropy(super().forward(ids), labels)

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(loss := self(*batch))
        self.clip_gradients(self.optimizers(), 0.1)
        self.optimizers().step()
        self.lr_schedulers().step()
        self.log("loss", loss)

    def configure_optimizers(self):
        given = super().configure_optimizers()
        return [given["optimizer"]], [given["lr_scheduler"]["scheduler"]]


def batches(count=4, rows=ROWS):
    ids = torch.randint(WORDS, (count * rows,), generator=torch.Generator().manual_seed(1))
    return DataLoader(TensorDataset(ids, ids % 7), rows)


def trainer_for(device="cpu", package="lightning.pytorch", callbacks=(), **options):
    """`trainer.seen` has what each training step logged, and `trainer.peaks` each step's peak."""
    lightning = library(package)

    class Recorder(lightning.Callback):
        def start(self, *_, **__):
            self.watch = snugfit.watch(device=device)
            self.reading = self.watch.__enter__()

        def stop(self, *_, **__):
            self.watch.__exit__(*sys.exc_info())
            trainer.peaks.append(self.reading.peak_bytes)

        def on_train_batch_end(self, *args):
            trainer.seen.append({name: each.item() for name, each in trainer.callback_metrics.items()})

    class Peaks(Recorder):
        on_train_batch_start = on_validation_batch_start = Recorder.start
        on_test_batch_start = on_predict_batch_start = Recorder.start
        on_after_backward = on_validation_batch_end = on_test_batch_end = on_predict_batch_end = Recorder.stop

    recorder = Peaks() if options.pop("peaks", False) else Recorder()
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    options = {"accelerator": device, "devices": 1, "max_epochs": 1, **quiet, **options}
    trainer = lightning.Trainer(callbacks=[recorder, *callbacks], **options)
    trainer.seen, trainer.peaks = [], []
    return trainer


def outcome(module, data=None, validates=True, ckpt_path=None, **options):
    """All that a run leaves behind."""
    trainer, data = trainer_for(**options), data or batches()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"(pytorch_)?lightning\.", category=PossibleUserWarning)
        trainer.fit(module, data, batches(2, data.batch_size) if validates else None, ckpt_path=ckpt_path)
    last = {name: each.item() for name, each in trainer.callback_metrics.items()}
    weights = {name: each.to("cpu", copy=True) for name, each in module.state_dict().items()}
    return {"seen": trainer.seen, "last": last, "losses": [*module.losses], "weights": weights}
