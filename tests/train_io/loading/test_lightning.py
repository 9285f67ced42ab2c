"""Lightning's loops in one process. test_trainers.py runs its example on two."""

import pytest
import torch

from tests.support.shards import write_counting
from tests.train_io.helpers import Job, real_ids
from train_io import Loader


@pytest.fixture
def url(tmp_path):
    return write_counting(tmp_path / "data", [16])


@pytest.fixture
def fit(url, tmp_path):
    """It gives the batches of training, and those of each validation. A checkpoint is saved after each epoch."""
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.trained, self.validations = torch.nn.Parameter(torch.zeros(())), [], []

        def train_dataloader(self):
            return Loader(url, 2)

        def training_step(self, batch):
            self.trained.append(real_ids(batch))
            return self.weight * 1

        def on_validation_epoch_start(self):
            self.validations.append([])

        def validation_step(self, batch):
            self.validations[-1].append(real_ids(batch))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def run(epochs, after_epoch=None, validation=None, **settings):
        module, saver = Module(), ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, callbacks=[saver], **quiet, **settings)
        checkpoint = None if after_epoch is None else tmp_path / f"epoch={after_epoch}.ckpt"
        trainer.fit(module, val_dataloaders=validation, ckpt_path=checkpoint)
        return module.trained, module.validations

    return run


@pytest.mark.parametrize(("limit", "batches"), [(1.0, 8), (1, 1), (3, 3), (7, 7), (0.5, 4)])
@pytest.mark.parametrize("validates", [False, True])
def test_each_epoch_has_the_next_rows_after_a_resume_from_an_epochs_end_too(url, fit, limit, batches, validates):
    expected = Job(url, 2).take(4 * batches)
    settings = {"limit_train_batches": limit, "validation": Loader(url, 8) if validates else None}
    assert fit(4, **settings)[0] == expected
    assert fit(4, after_epoch=1, **settings)[0] == expected[2 * batches :]


def test_a_loader_that_is_made_anew_for_each_epoch_has_that_epochs_order(url, fit):
    expected = Job(url, 2).until(3)
    assert fit(3, reload_dataloaders_every_n_epochs=1)[0] == expected
    assert fit(3, after_epoch=0, reload_dataloaders_every_n_epochs=1)[0] == expected[8:]


@pytest.mark.parametrize("limit", [8, 3])
def test_each_validation_on_a_train_split_has_the_same_rows_after_the_sanity_check(url, fit, limit):
    batches = Job(url, 2).until(1)
    assert fit(2, validation=Loader(url, 2), limit_val_batches=limit)[1] == [batches[:2], *[batches[:limit]] * 2]


def test_overfitting_repeats_its_batches(url, fit):
    assert fit(3, overfit_batches=2)[0] == Job(url, 2).take(2) * 3
