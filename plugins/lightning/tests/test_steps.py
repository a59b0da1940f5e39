"""Under a budget, a trainer logs, returns and learns what it would with the plain module."""

import copy
import pickle

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import snugfit

pytest.importorskip("lightning")
import torchmetrics

from lightning_runs import ROWS, WORDS, Manual, Model, Words, batches, library, outcome, trainer_for

pytestmark = pytest.mark.filterwarnings("error::snugfit._errors.SnugfitWarning")
slow = pytest.mark.slow
BUDGET = 1_500_000
CLOSE = {"rtol": 1e-4, "atol": 2e-5, "check_device": False}


def check(kind, budget=BUDGET, close=CLOSE, **options):
    found = outcome(fitted := snugfit.fit(kind(), budget), **options)
    assert_close(found, outcome(plain := kind(), **options), **close)
    return fitted, plain


@pytest.mark.parametrize("package", ["lightning.pytorch", pytest.param("pytorch_lightning", marks=slow)])
def test_every_step_is_inside_the_budget(package, device):
    kind, results = type("Own", (Words, library(package).LightningModule), {}), []
    for module in (snugfit.fit(kind(), BUDGET), kind()):
        trainer = trainer_for(device, package, peaks=True)
        trainer.fit(module, batches(3), batches(1))
        tested, predicted = (
            trainer.test(module, batches(1), verbose=False),
            trainer.predict(module, batches(1)),
        )
        results.append((trainer.peaks, [trainer.seen, tested, predicted, module.losses, module.state_dict()]))
    (peaks, found), (plain_peaks, expected) = results
    assert_close(found, expected, **CLOSE)
    assert len(peaks) == 7 and max(peaks) <= BUDGET < min(plain_peaks)


class Busy(Model):
    """It logs in the ways that people do."""

    def __init__(self):
        super().__init__()
        self.every, self.collected = 5, {"train": []}
        self.scores = torchmetrics.MetricCollection(
            [
                torchmetrics.F1Score("multiclass", num_classes=WORDS),
                torchmetrics.Recall("multiclass", num_classes=WORDS),
            ]
        )
        self.ranking = torchmetrics.AUROC("binary")

    def training_step(self, batch, batch_idx):
        ids, labels = batch
        loss = F.cross_entropy(logits := self(ids), labels) * (1 + self.current_epoch)
        self.log("loss", loss)
        self.log("percent", 100 * self.accuracy(logits, labels).item())
        self.log_dict(self.scores(logits, labels))
        self.ranking(self.embed(ids)[:, 0], labels % 2)
        self.log("ranking", self.ranking, on_step=True, on_epoch=True)
        self.log("so_far", self.accuracy.compute())
        self.log("rate", self.optimizers().param_groups[0]["lr"])
        self.log("next_rate", self.lr_schedulers().get_last_lr()[0])
        self.collected["train"].append({"hits": self.accuracy(logits, labels)})
        if batch_idx % self.every == 3:
            loss *= 2
        return {"loss": loss, "size": len(ids)}

    def on_train_epoch_end(self):
        self.log("hits", torch.stack([each["hits"] for each in self.collected["train"]]).mean())
        self.log_dict(self.scores.compute())
        self.collected["train"].clear()


def test_logs_and_metrics_are_right_and_are_not_traced_at_each_step(asked):
    counts = []

    class Count(library().Callback):
        def on_train_batch_end(self, *args):
            counts.append(asked.captures)

    fitted, plain = check(Busy, data=batches(10), validates=False, callbacks=[Count()])
    assert counts[3] == counts[9] <= 3
    assert fitted.accuracy.update_count == plain.accuracy.update_count == 20


@slow
def test_a_metric_of_the_whole_logits_is_part_of_the_plan(asked):
    class Perplexed(Model):
        def __init__(self):
            super().__init__()
            self.perplexity = torchmetrics.text.Perplexity()

        def training_step(self, batch, batch_idx):
            loss = F.cross_entropy(logits := self(batch[0]), batch[1])
            self.perplexity(logits[None], batch[1][None])
            self.log("perplexity", self.perplexity, on_step=True, on_epoch=True)
            return loss

    fitted, _ = check(Perplexed, data=batches(5), validates=False)
    assert asked.captures <= 2 and "Perplexed" in str(snugfit.report(fitted))


def test_what_the_step_reads_of_the_trainer_is_never_stale():
    class Warming(Model):
        def training_step(self, batch, batch_idx):
            scale = min(1.0, (self.global_step + 1) / 3) + self.current_epoch + batch_idx
            rate = self.trainer.optimizers[0].param_groups[0]["lr"]
            return super().training_step(batch, 0) * scale * rate * (2 if self.trainer.is_last_batch else 1)

    check(Warming, "20MiB", data=batches(3, 9), validates=False, max_epochs=2)


def test_a_metric_can_be_the_loss():
    class Regression(Model):
        def __init__(self):
            super().__init__()
            self.error, self.other = torchmetrics.MeanSquaredError(), torchmetrics.MeanAbsoluteError()

        def training_step(self, batch, batch_idx):
            guess, target = self(batch[0]).mean(-1), batch[1].float()
            self.last = self.other(guess, target)
            loss = self.error(guess, target)
            self.log("error", self.error, on_epoch=True)
            return loss if batch_idx == 0 else loss + self.last

    fitted, plain = check(Regression, "20MiB", data=batches(3, 9), validates=False)
    assert type(fitted.last) is torch.Tensor
    assert_close(fitted.other.compute(), plain.other.compute())


@pytest.mark.parametrize("use", ["trainer", "metric", "list"])
def test_what_cannot_wait_is_a_gap_and_still_right(use):
    class Curious(Model):
        def __init__(self):
            super().__init__()
            self.ranking = torchmetrics.AUROC("binary")

        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            if use == "trainer":
                self.trainer.should_stop = self.global_step == 2
            elif use == "metric":
                self.ranking.update(self(batch[0])[:, 0], batch[1] % 2)
                loss = loss * self.ranking.compute()
            else:
                loss = loss / torch.stack(self.losses).mean()
            return loss

    reason = {"trainer": "self.trainer is used", "metric": "BinaryAUROC", "list": "self.losses"}[use]
    with pytest.warns(UserWarning, match=reason) as caught:
        check(Curious, "20MiB", data=batches(4, 19), validates=False, min_epochs=0)
    assert sum("unverified" in str(each.message) for each in caught) == 1


def test_a_list_that_keeps_the_first_few_is_no_gap(asked):
    class Sampling(Model):
        def training_step(self, batch, batch_idx):
            if len(self.losses) < 3:
                self.losses.append(batch[0][0].float())
            return self(batch[0]).mean() * len(self.losses)

    fitted, _ = check(Sampling, "20MiB", data=batches(7, 9), validates=False)
    assert len(fitted.losses) == 3 and asked.captures <= 4


@slow
def test_calls_of_the_logger_are_made_once_a_step():
    class Notes(library().loggers.logger.DummyLogger):
        def __init__(self):
            super().__init__()
            self.notes = []

        def log_text(self, value):
            self.notes.append(value.item())

    class Writing(Model):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            if self.logger:
                self.logger.log_text(loss)
            return loss

    found = outcome(snugfit.fit(Writing(), BUDGET), validates=False, logger=(logger := Notes()))
    assert logger.notes == [each.item() for each in found["losses"]]


@slow
def test_manual_optimization_fits_each_module_and_says_so():
    with pytest.warns(UserWarning, match="training_step optimizes manually"):
        check(Manual, validates=False)
        (trainer := trainer_for(peaks=True)).fit(snugfit.fit(Manual(), BUDGET), batches(2))
    assert max(trainer.peaks) <= BUDGET


def test_toggled_optimizers_are_not_traced_at_each_step(asked):
    class Alternating(Manual):
        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                with self.toggled_optimizer(optimizer):
                    self.manual_backward(self(*batch))
                    optimizer.step()
                    optimizer.zero_grad()

        def configure_optimizers(self):
            return [torch.optim.SGD(each.parameters(), 0.1) for each in (self.head, self.body)]

    with pytest.warns(UserWarning, match="optimizes manually"):
        check(Alternating, "20MiB", data=batches(4, 9), validates=False)
    assert asked.captures <= 3


@slow
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed", "bf16-true", "64-true"])
def test_precisions(precision, device):
    def run(module):
        is_scaled = precision == "16-mixed"  # By its name, Lightning would take bfloat16 on the CPU.
        options = {"plugins": library().plugins.MixedPrecision(precision, device)} if is_scaled else {}
        found = outcome(module, device=device, gradient_clip_val=0.1, **(options or {"precision": precision}))
        return torch.stack(found["losses"]).double()

    assert_close(run(snugfit.fit(Model(), BUDGET)), run(Model()), rtol=2e-2, atol=0)


def test_forward_and_methods_are_fitted_as_any_modules_are():
    class Scorer(Model):
        def forward(self, ids):
            return super().forward(ids).logsumexp(-1)

        def best(self, ids):
            return super().forward(ids).amax(-1)

    module, ids = Scorer(), torch.arange(ROWS)
    fitted, names = snugfit.fit(module, "500kB"), set(vars(module))
    assert isinstance(fitted, Scorer) and fitted.eval() is fitted and fitted.plan(ids).verified
    with torch.no_grad():
        with snugfit.watch("500kB"):
            found = [fitted(ids), fitted.forward(ids), fitted.best(ids)]
        assert_close(found, [module(ids), module(ids), module.best(ids)])
    assert set(vars(module)) == names


def test_copies_and_pickles_keep_their_budget():
    fitted = snugfit.fit(snugfit.fit(Model(), "1GiB"), 1000)
    for other in (fitted, copy.deepcopy(fitted), pickle.loads(pickle.dumps(fitted))):
        assert (other.head is fitted.head) == (other is fitted)
        with pytest.raises(snugfit.BudgetError), torch.no_grad():
            other(torch.arange(5))


def test_an_error_in_a_step_leaves_the_module_as_it_was():
    fitted, trainer = snugfit.fit(module := Model(), 1000), trainer_for(limit_train_batches=1)
    names = set(vars(module)), set(vars(module.accuracy))
    with pytest.raises(snugfit.BudgetError):
        trainer.fit(fitted, batches(1, 5))
    assert module.trainer is trainer and module.losses == [] and module.accuracy.update_count == 0
    assert (set(vars(module)) - {"_hparams"}, set(vars(module.accuracy))) == names
