"""With a device budget, the state need not fit the device, and the trainer is used as before."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import snugfit
from snugfit_elixir_chunk import load_training_state, save_training_state

pytest.importorskip("lightning")

from lightning_runs import Manual, Model, batches, library, outcome, trainer_for

pytestmark = pytest.mark.filterwarnings("error::snugfit._errors.SnugfitWarning")
slow = pytest.mark.slow
SIZES = {"width": 256, "layers": 8}
"""2.3 MB of weights, and 9 MB with their gradients and AdamW's state."""
TIGHT, ROOMY = 2_000_000, 100_000_000
CLOSE = {"rtol": 1e-3, "atol": 1e-4, "check_device": False}


def fitted(kind=Model, budget=TIGHT, **options):
    return snugfit.fit(kind(**SIZES), device_budget=budget, **options)


def run(module, count=4, **options):
    return outcome(module, batches(count, 31), **options)


def is_offloaded(module):
    return type(module.head.weight) is not nn.Parameter


@pytest.mark.parametrize("budget", [TIGHT, ROOMY])
def test_a_whole_run_matches_and_holds_the_budget(budget, device):
    options = {"device": device, "accumulate_grad_batches": 2, "gradient_clip_val": 0.05}
    module, data, trainer = fitted(budget=budget), batches(4, 31), trainer_for(**options)
    with snugfit.watch(budget, device=device):
        trainer.fit(module, data, batches(2, 31))
    assert is_offloaded(module) == (budget == TIGHT) and module.offload_plan.verified
    plain, reference = Model(**SIZES), trainer_for(**options)
    reference.fit(plain, data, batches(2, 31))
    assert_close(
        trainer.test(module, data, verbose=False), reference.test(plain, data, verbose=False), **CLOSE
    )
    assert_close([trainer.seen, module.state_dict()], [reference.seen, plain.state_dict()], **CLOSE)


def test_checkpoints_go_both_ways(tmp_path, device):
    def start(module, name):
        (trainer := trainer_for(device)).fit(module, batches(2, 31))
        trainer.save_checkpoint(tmp_path / name)
        assert b"snugfit" not in (tmp_path / name).read_bytes()
        return {"ckpt_path": tmp_path / name, "max_epochs": 2, "validates": False, "device": device}

    from_fitted, from_plain = start(fitted(), "fitted"), start(Model(**SIZES), "plain")
    expected = run(Model(**SIZES), 2, **from_plain)
    assert_close(run(Model(**SIZES), 2, **from_fitted), expected, **CLOSE)
    assert_close(run(fitted(), 2, **from_plain), expected, **CLOSE)


def test_validating_first_and_fitting_twice():
    results = []
    for module in (fitted(), Model(**SIZES)):
        before = trainer_for().validate(module, batches(1, 31), verbose=False)
        results.append([before, run(module, 2, validates=False), run(module, 2, validates=False)])
    assert_close(*results, **CLOSE)


@slow
def test_max_grad_norm_clips_as_the_trainer_does():
    found = run(fitted(max_grad_norm=0.01), 2, validates=False)
    assert_close(found, run(Model(**SIZES), 2, validates=False, gradient_clip_val=0.01), **CLOSE)


def test_manual_optimization():
    with pytest.warns(UserWarning, match="optimizes manually"):
        found = run(module := fitted(Manual), validates=False)
    assert is_offloaded(module)
    assert_close(found, run(Manual(**SIZES), validates=False), **CLOSE)


@slow
@pytest.mark.parametrize("budget", [TIGHT, None])
@pytest.mark.parametrize("name", ["EMAWeightAveraging", "StochasticWeightAveraging"])
def test_weight_averaging(name, budget, device):
    def averaged(module):
        arguments = {"decay": 0.5} if name.startswith("EMA") else {"swa_lrs": 1e-3, "swa_epoch_start": 2}
        callback = getattr(library().callbacks, name)(**arguments)
        return run(module, 2, callbacks=[callback], max_epochs=3, device=device)

    module = fitted() if budget else snugfit.fit(Model(**SIZES), "3MB")
    assert_close(averaged(module), averaged(Model(**SIZES)), **CLOSE)


@slow
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed", "bf16-true", "dtype"])
def test_precisions(precision, device):
    def losses(module, precision):
        is_scaled = precision == "16-mixed"  # By its name, Lightning would take bfloat16 on the CPU.
        options = {"plugins": library().plugins.MixedPrecision(precision, device)} if is_scaled else {}
        found = run(module, device=device, gradient_clip_val=0.1, **(options or {"precision": precision}))
        return torch.stack(found["losses"]).double()

    if precision == "dtype":
        found, precision = losses(module := fitted(dtype=torch.bfloat16), "32-true"), "32-true"
    else:
        found = losses(module := fitted(), precision)
    assert is_offloaded(module)
    assert_close(found, losses(Model(**SIZES), precision), rtol=3e-2, atol=0)


@slow
def test_the_summary_the_tuner_and_clipping_by_value(tmp_path):
    class Tuned(Model):
        def __init__(self, **sizes):
            super().__init__(**sizes)
            self.lr, self.example_input_array = 1e-3, torch.arange(5)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.lr, momentum=0.5)

    results = []
    for module in (fitted(Tuned), Tuned(**SIZES)):
        options = {
            "gradient_clip_val": 0.01,
            "gradient_clip_algorithm": "value",
            "enable_model_summary": True,
        }
        trainer = trainer_for(default_root_dir=tmp_path, **options)
        search = (
            library().tuner.Tuner(trainer).lr_find(module, batches(4, 31), num_training=4, update_attr=False)
        )
        trainer.fit(module, batches(4, 31))
        results.append([search.results["loss"], module.state_dict()])
    assert_close(*results, **CLOSE)


def test_what_cannot_work_is_refused_by_name():
    class Two(Manual):
        def configure_optimizers(self):
            return [torch.optim.SGD(each.parameters(), 0.1) for each in (self.head, self.body)]

        def training_step(self, batch, batch_idx):
            self(*batch)

    with pytest.raises(snugfit.SnugfitError, match="configure_optimizers returned 2"):
        run(fitted(Two), validates=False)
    module = Model()
    with pytest.raises(snugfit.SnugfitError, match="Leave optimizer out"):
        run(snugfit.fit(module, optimizer=torch.optim.SGD(module.parameters())), validates=False)
    with pytest.raises(snugfit.SnugfitError, match="outputs cannot go with a device_budget"):
        run(fitted(outputs=("loss",)))

    class Sharding(library().strategies.SingleDeviceStrategy.__base__):
        root_device, is_global_zero = torch.device("cpu"), True
        model_to_device = reduce = barrier = broadcast = all_gather = lambda *_, **__: None

    with pytest.raises(snugfit.SnugfitError, match="has a Sharding"):
        run(fitted(), strategy=Sharding())


def test_without_a_trainer_it_is_fitted_as_any_module_is(device):
    module, ids = fitted(budget=1_500_000, device=device), torch.arange(7)
    with snugfit.watch(1_500_000, device=device):
        found = module.to(device)(ids)
    assert_close(found, Model(**SIZES)(ids).detach(), **CLOSE)


def test_a_loop_of_ones_own_can_save_its_training_state(tmp_path):
    def start():
        optimizer = torch.optim.AdamW((module := Model()).parameters())
        return snugfit.fit(module, device="cpu", optimizer=optimizer), optimizer

    (module, optimizer), other = start(), start()
    module(torch.arange(5)).sum().backward()
    optimizer.step()
    save_training_state(tmp_path, module, optimizer)
    load_training_state(tmp_path, *other)
    assert_close(other[0].state_dict(), module.state_dict())
