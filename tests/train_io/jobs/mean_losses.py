"""Models with LoaderMixin whose loss is each batch's own mean, as they take no count of the step's labels."""

import torch

from train_io import Loader

KINDS = ["classifier", "regression", "T5", "uncounted"]
FIELDS = ["input_ids", "attention_mask", "labels", "valid"]
LEARNING_RATE = 0.1


def new_model(kind):
    from transformers import BertConfig, BertForSequenceClassification

    from tests.train_io.jobs import mixin_trainers

    if kind == "T5":
        return mixin_trainers.new_model("Seq2SeqTrainer")
    if kind == "uncounted":
        model = mixin_trainers.new_model("Trainer")
        model.accepts_loss_kwargs = False  # As Gemma 4 has it.
        return model
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    outputs = 3 if kind == "classifier" else 1
    return BertForSequenceClassification(BertConfig(vocab_size=64, num_labels=outputs, **sizes, **no_dropout))


def weights_of(model):
    return torch.cat([weights.flatten() for weights in model.parameters()]).tolist()


def run(kind, url, output):
    """One epoch in steps of 8 rows, by plain SGD, which shows a gradient of the wrong size as Adam would not."""
    import transformers

    from train_io.trainers import LoaderMixin

    class Trainer(LoaderMixin, transformers.Seq2SeqTrainer if kind == "T5" else transformers.Trainer):
        pass

    settings = {"optim": "sgd", "learning_rate": LEARNING_RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    settings |= {"num_train_epochs": 1, "gradient_accumulation_steps": 4, "logging_steps": 1, "save_strategy": "no"}
    settings |= {"use_cpu": True, "report_to": "none", "disable_tqdm": True}
    if kind == "T5":
        generating = {"predict_with_generate": True, "generation_max_length": 4}
        arguments = transformers.Seq2SeqTrainingArguments(output, **generating, **settings)
    else:
        arguments = transformers.TrainingArguments(output, **settings)
    model = new_model(kind)
    trainer = Trainer(model=model, args=arguments, train_dataset=Loader(url, 1, global_batch_size=8, fields=FIELDS))
    trainer.train()
    prediction = trainer.predict(Loader(url, 1, fields=FIELDS))
    return {
        "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
        "weights": weights_of(model),
        "test_loss": prediction.metrics["test_loss"],
        "predictions": len(prediction.predictions),
    }


def run_all(output):
    return {kind: run(kind, f"{output}/{kind}", output) for kind in KINDS}
