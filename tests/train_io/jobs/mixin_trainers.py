"""Trainer, Seq2SeqTrainer and SFTTrainer with LoaderMixin, on tiny models."""

import torch
import torch.distributed as dist

from train_io import Loader

KINDS = ["Trainer", "Seq2SeqTrainer", "SFTTrainer"]
FIELDS = ["input_ids", "attention_mask", "labels", "valid"]


def new_model(kind):
    from transformers import LlamaConfig, LlamaForCausalLM, T5Config, T5ForConditionalGeneration

    torch.manual_seed(0)
    if kind == "Seq2SeqTrainer":
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
        return T5ForConditionalGeneration(T5Config(vocab_size=64, dropout_rate=0.0, decoder_start_token_id=0, **sizes))
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=64, **sizes))


def arguments_for(kind, output, **settings):
    import transformers

    settings |= {"num_train_epochs": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    settings |= {"learning_rate": 0.01, "save_steps": 2, "use_cpu": True, "report_to": "none", "disable_tqdm": True}
    if kind == "SFTTrainer":
        import trl

        return trl.SFTConfig(str(output), bf16=False, gradient_checkpointing=False, **settings)
    if kind == "Seq2SeqTrainer":
        generating = {"predict_with_generate": True, "generation_max_length": 4}
        return transformers.Seq2SeqTrainingArguments(str(output), **generating, **settings)
    return transformers.TrainingArguments(str(output), **settings)


def new_trainer(kind, output, train_dataset, eval_dataset=None, compute_metrics=None, model=None, **settings):
    import tokenizers
    import transformers

    from train_io.trainers import LoaderMixin

    library = transformers
    if kind == "SFTTrainer":
        import trl as library

    class Trainer(LoaderMixin, getattr(library, kind)):
        pass

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(id_): id_ for id_ in range(64)}, "0"))
    return Trainer(
        model=model or new_model(kind),
        args=arguments_for(kind, output, **settings),
        train_dataset=train_dataset,
        eval_dataset=eval_dataset,
        processing_class=transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1"),
        compute_metrics=compute_metrics,
    )


def watch(model):
    """A list that gets the first id of each row, for every batch that the model trains on."""
    fed = []

    def record(module, _, inputs):
        assert "valid" not in inputs
        if module.training:
            fed.append(inputs["input_ids"][:, 0].tolist())

    model.register_forward_pre_hook(record, with_kwargs=True)
    return fed


def unpadded(labels):
    return [row[row > 0].tolist() for row in labels]


def run(kind, url, output, step):
    evaluated = []

    def keep_labels(prediction):
        assert len(prediction.predictions) == len(prediction.label_ids)
        evaluated.append(unpadded(prediction.label_ids))
        return {}

    loader = Loader(url, 2, global_batch_size=8, fields=FIELDS)
    held_out = Loader(f"{output}/held-out", 3, fields=FIELDS)
    trainer = new_trainer(kind, f"{output}/{kind}/{step}", loader, held_out, keep_labels, eval_strategy="epoch")
    fed = watch(trainer.model)
    trainer.train(None if step == "0" else f"{output}/{kind}/0/checkpoint-{step}")
    dist.barrier()
    return {
        "fed": fed,
        "weights": torch.cat([weights.flatten() for weights in trainer.model.parameters()]).tolist(),
        "eval_loss": [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry][-1],
        "evaluated": list(evaluated),
        "predicted": unpadded(trainer.predict(held_out).label_ids),
    }


def run_all(url, output, resumed_steps):
    return {f"{kind} {step}": run(kind, url, output, step) for kind in KINDS for step in ["0", *resumed_steps]}
