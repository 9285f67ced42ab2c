import itertools

import pytest
import yaml

from tests.workflows.support import CONFIGS, Written, padded, save_repository, stand_in, tokenizer_of

LONG = "a very long review " * 20
HELD_OUT = [" = Held out = \n", " Only in validation . \n", " Only in test . \n"]
TEMPLATES = {
    "npvinHnivqn/EnglishDictionary": "{word}: {definition}",
    "marksverdhei/wordnet-definitions-en-2021": "{Word}: {Definition}. Example: {Example}",
    "fancyzhx/ag_news": "{text}",
    "stanfordnlp/imdb": "{text}",
    "cornell-movie-review-data/rotten_tomatoes": "{text}",
    "abisee/cnn_dailymail": "{article}",
    "Yelp/yelp_review_full": "{text}",
    "daspartho/urban_dictionary": "{word}: {definition}. Example: {example}",
    "LM-Lexicon/Slang": "{term}: {definition}. Example: {context}",
    "MLBtrio/genz-slang-dataset": "{Slang}: {Description}. Example: {Example}",
}


def wikitext(*lines):
    def rows(texts):
        return [{"text": text} for text in texts]

    return {
        "train": rows([*lines, "", " \n", HELD_OUT[0]]),
        "validation": rows(HELD_OUT[:2]),
        "test": rows(HELD_OUT[2:]),
    }


def table(name):
    columns = [part.partition("}")[0] for part in TEMPLATES[name].split("{")[1:]]
    rows = [{column: f"{column} {number} of {name[-9:]}" for column in columns} | {"label": 1} for number in range(6)]
    rows[1][columns[-1]] = None
    rows[2][columns[0]] = name + LONG
    return {"train": rows, "test": [dict.fromkeys(columns, "a split that the mix does not use") | {"label": 0}]}


REPOSITORIES = {
    ("Salesforce/wikitext", "wikitext-103-raw-v1"): wikitext(" In both . \n", " Only in the large one . \n"),
    ("Salesforce/wikitext", "wikitext-2-raw-v1"): wikitext(" In both . \n", " Only in the small one . \n"),
    **{(name, "3.0.0" if "cnn" in name else None): table(name) for name in TEMPLATES},
}
TRAINING = [
    *(" In both . \n", " Only in the large one . \n", " Only in the small one . \n"),
    *(
        text.format(**row)
        for name, text in TEMPLATES.items()
        for row in table(name)["train"]
        if None not in row.values()
    ),
]


@pytest.fixture(scope="module")
def qwen_like(tmp_path_factory):
    """As in Qwen 3, ids pass 65,535, and the tokenizer's own pad token is not its eos_token."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokens = [*(f"unused{number}" for number in range(65500)), *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    folder = tmp_path_factory.mktemp("tokenizer")
    PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|endoftext|>"
    ).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def overrides(tmp_path_factory, qwen_like):
    folders = {
        key: save_repository(tmp_path_factory.mktemp("repository"), **splits) for key, splits in REPOSITORIES.items()
    }
    changes = {"tokenizer.name": qwen_like}
    for name, source in yaml.safe_load((CONFIGS / "corpus_mix.yaml").read_text())["sources"].items():
        changes |= stand_in(name, folders[source["hf"], source.get("config")])
    return changes


@pytest.fixture(scope="module")
def mix(tmp_path_factory, overrides):
    return Written("corpus_mix.yaml", tmp_path_factory.mktemp("mix"), overrides)


@pytest.fixture(scope="module")
def slowly(qwen_like):
    tokenizer = tokenizer_of(qwen_like, pad_token="<|im_end|>")
    return lambda texts: [padded(tokenizer, text, 128) for text in texts]


def test_every_row_is_saved_in_32_bits_and_padded_with_eos(mix, slowly):
    assert sorted(mix.tokens()) == sorted(slowly(TRAINING))
    assert mix.rows()[0]["input_ids"].dtype == "uint32"


def test_a_null_cell_drops_its_row_and_never_becomes_the_word_none(mix, qwen_like):
    texts = ["".join(tokenizer_of(qwen_like).convert_ids_to_tokens(ids)) for ids, _ in mix.tokens()]
    assert any("Example" in text for text in texts) and not any("None" in text for text in texts)
    assert mix.manifest.sources["genz_slang"].dropped == {"blank": 1}
    assert mix.dropped["blank"] == len(TEMPLATES) + 4


def test_held_out_text_is_in_validation_once_and_never_in_training(mix, slowly):
    assert sorted(mix.tokens("validation")) == sorted(slowly(HELD_OUT))
    assert not [row for row in mix.tokens() if row in slowly(HELD_OUT)]
    assert mix.dropped["duplicate"] == 3 + 2 + 1  # The second held-out source, the leaked heading twice, "In both".


def test_the_sources_are_shuffled_together(mix):
    sources = [source for (source,) in mix.values("source")]
    assert sum(one != other for one, other in itertools.pairwise(sources)) > len(sources) / 2


def test_what_truncation_threw_away_is_counted(mix, qwen_like):
    excess = [len(tokenizer_of(qwen_like)(text)["input_ids"]) - 128 for text in TRAINING]
    counts = mix.manifest.sources.values()
    assert sum(source.truncated_documents for source in counts) == sum(tokens > 0 for tokens in excess) > 0
    assert sum(source.truncated_tokens for source in counts) == sum(tokens for tokens in excess if tokens > 0)


def test_a_source_that_changed_under_the_same_label_is_read_afresh(tmp_path, qwen_like, slowly):
    for text in ("the old review", "the new review"):
        source = {"hf": save_repository(tmp_path / "imdb", train=[{"text": text}]), "split": "train"}
        changes = {"tokenizer.name": qwen_like, "sources": {"imdb": source}}
        assert Written("corpus_mix.yaml", tmp_path / "out", changes, overwrite=True).tokens() == slowly([text])
