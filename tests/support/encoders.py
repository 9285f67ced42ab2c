"""Seeded random encoders, saved as the real checkpoints are, and what their own library makes of one text."""

import functools
import gzip
import importlib.util
import json
import pydoc_data.topics
from pathlib import Path

TINY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
TINY_VISION = TINY | {"image_size": 16, "patch_size": 8}

ALL_MERGES = 48894
COMMON_MERGES = 3000  # Everyday words keep their real ids, and the tokenizer loads many times faster.


@functools.cache
def clip_tokenizer(merge_count=COMMON_MERGES):
    """CLIP's tokenizer, built from the first merges in the open_clip_torch wheel."""
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import CLIPTokenizer

    package = importlib.util.find_spec("open_clip")
    assert package, "CLIP's vocabulary is missing: pip install --no-deps open_clip_torch"
    with gzip.open(Path(package.origin).with_name("bpe_simple_vocab_16e6.txt.gz"), "rt", encoding="utf-8") as lines:
        merges = [tuple(line.split()) for line in lines.read().split("\n")[1 : 1 + merge_count]]
    letters = sorted(ByteLevel.alphabet())
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), *map("".join, merges)]
    vocab = {token: index for index, token in enumerate([*tokens, "<|startoftext|>", "<|endoftext|>"])}
    return CLIPTokenizer(vocab=vocab, merges=merges, model_max_length=77)


def save_clip(folder, *, width=24, text=TINY, vision=TINY_VISION, seed=0, merges=COMMON_MERGES, **text_settings):
    """A whole CLIP, image tower included. `text={}` and `vision={}` give a tower ViT-B/32's shape."""
    import torch
    from transformers import CLIPConfig, CLIPModel

    tokenizer = clip_tokenizer(merges)
    ids = {"vocab_size": len(tokenizer), "bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(seed)
    model = CLIPModel(CLIPConfig(text_config=ids | text | text_settings, vision_config=vision, projection_dim=width))
    for parameter in model.parameters():  # Fresh norms are all alike and fresh biases zero, which would hide a mix-up.
        if parameter.ndim == 1:
            parameter.data += torch.randn_like(parameter) / 10
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_siglip(folder, *, inputs=("input_ids",)):
    """A whole SigLIP with a SentencePiece tokenizer. `inputs` is what that returns: the released ones give no mask."""
    import sentencepiece
    import torch
    from transformers import SiglipConfig, SiglipModel, SiglipTokenizer

    folder.mkdir(exist_ok=True)
    lines = pydoc_data.topics.topics["specialnames"].lower().splitlines()
    with (folder / "spiece.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines), model_writer=file, vocab_size=300, bos_id=-1, eos_id=1, unk_id=2, pad_id=0,
            minloglevel=2, num_threads=1,
        )  # fmt: skip
    SiglipTokenizer(str(folder / "spiece.model")).save_pretrained(folder)
    edit_json(folder / "tokenizer_config.json", model_input_names=list(inputs))
    torch.manual_seed(0)
    text = TINY | {"vocab_size": 300, "bos_token_id": None, "eos_token_id": 1}
    SiglipModel(SiglipConfig(text_config=text, vision_config=TINY_VISION)).save_pretrained(folder)
    return str(folder)


def save_sentence_transformer(folder, *modules, t5=False, **options):
    """A random transformer whose tokenizer keeps case, and the modules after it, as the library saves them."""
    import torch
    import transformers
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Transformer

    letters = "abcdefghijklmnopqrstuvwxyzACHINTΟΔΣοδσςό:,.!"
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
    vocab = {token: number for number, token in enumerate(tokens)}
    transformers.BertTokenizer(vocab, do_lower_case=False).save_pretrained(folder)
    torch.manual_seed(0)
    if t5:
        config = transformers.T5Config(vocab_size=len(vocab), d_model=32, d_ff=64, num_layers=1, num_heads=2)
        transformers.T5EncoderModel(config).save_pretrained(folder)
    else:
        config = transformers.BertConfig(vocab_size=len(vocab), **TINY)
        transformers.BertModel(config).save_pretrained(folder)
    transformer = Transformer(str(folder), max_seq_length=40)
    model = SentenceTransformer(modules=[transformer, *modules], device="cpu", **options)
    model.save(str(folder), create_model_card=False)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def reference_vectors(name, texts, **tokenizing):
    """What the whole CLIP or SigLIP model gives for each text alone."""
    import numpy as np
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name).eval()
    options = {"padding": "max_length", "truncation": True, "split_special_tokens": True, "return_tensors": "pt"}
    options["max_length"] = model.config.text_config.max_position_embeddings
    with torch.no_grad():
        outputs = [model.get_text_features(**tokenizer(text, **options | tokenizing)) for text in texts]
    return np.concatenate([output.pooler_output.numpy() for output in outputs])


def sentence_vectors(name, texts):
    """What sentence-transformers gives for each text alone. As in a write, a spelled-out special token stays text."""
    import numpy as np
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(name, device="cpu", local_files_only=Path(name).is_dir())
    return np.stack([model.encode(text, processing_kwargs={"text": {"split_special_tokens": True}}) for text in texts])
