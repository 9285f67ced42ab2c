"""Stock trainers on a Parquet export, with none of our code, against the model's own loss on the Loader's batches."""

import pytest
import transformers
import trl

from tests.train_io.chats import sensitive_model, write_chats
from tests.wdsprep.exports.support import exported
from train_io import Loader

SETTINGS = {"max_steps": 1, "use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}


def trainer_for(kind, rows, tokenizer, output):
    """As docs/trainers.md has them, with all rows in one step."""
    model = sensitive_model()
    if kind == "SFTTrainer":
        sizes = {"per_device_train_batch_size": len(rows), "bf16": False}
        arguments = trl.SFTConfig(output, max_length=None, **sizes, **SETTINGS)
        return trl.SFTTrainer(model, arguments, train_dataset=rows, processing_class=tokenizer)
    if "position_ids" in rows.column_names:
        sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": len(rows)}
        return transformers.Trainer(model, transformers.TrainingArguments(output, **sizes, **SETTINGS), None, rows)
    arguments = transformers.TrainingArguments(output, per_device_train_batch_size=len(rows), **SETTINGS)
    return transformers.Trainer(model, arguments, transformers.DataCollatorForSeq2Seq(tokenizer), rows)


@pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer"])
@pytest.mark.parametrize("mode", ["pad", "ragged", "fit"])
def test_a_stock_trainers_loss_equals_that_from_the_loader(tmp_path, mode, kind):
    url = write_chats(tmp_path, 11, mode, varied=True)
    rows = exported(url, tmp_path / "out")["train"]
    assert len(set(map(len, rows["input_ids"]))) > 1
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out/tokenizer")
    (batch,) = Loader(url, len(rows))
    loss = trainer_for(kind, rows, tokenizer, str(tmp_path / "run")).train().training_loss
    assert loss == pytest.approx(sensitive_model()(**batch).loss.item(), rel=1e-5)
    if mode == "fit":  # The model is one for which it matters.
        attending_across = sensitive_model()(input_ids=batch["input_ids"], labels=batch["labels"]).loss.item()
        assert loss != pytest.approx(attending_across, rel=1e-3)
