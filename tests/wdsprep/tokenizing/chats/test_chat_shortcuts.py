"""A batch gives what the careful way gives for each of its chats, with far less work."""

import dataclasses
import json

import msgspec
import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors

import wdsprep
from tests.wdsprep.support import SMOL, auto, column, write
from tests.wdsprep.tokenizing.chats import support as chat_support
from tests.wdsprep.tokenizing.chats.support import (
    FAMILIES,
    assistant,
    bracketed,
    random_chats,
    tokenizer_folder,
    unmarked,
    user,
)
from wdsprep.sources.render.chat_layouts import BadChatError
from wdsprep.tokenizing.backend import Reference
from wdsprep.tokenizing.chats import batches
from wdsprep.tokenizing.chats.encoder import ChatEncoder, EncodedChat
from wdsprep.tokenizing.chats.plain_chats import PlainChatMasker
from wdsprep.tokenizing.chats.template import ChatTemplate
from wdsprep.tokenizing.resolve import resolve_tokenizer

PLAIN = [[user(f"Tide {n}?"), assistant(f"Low {n}."), user(f"Why {n}?"), assistant(f"Moon {n}.")] for n in range(30)]


@pytest.fixture(autouse=True)
def no_sample(monkeypatch, request):
    if "tmp_path" not in request.fixturenames:  # Whole writes keep it.
        monkeypatch.setattr(batches._Batch, "_check_sample", lambda *arguments: None)


def in_a_batch(encoder, chats, length=10_000):
    return batches.encode_chats(encoder, Reference.load(encoder._resolved, True), chats, length)


def assert_equals_the_careful_way(encoder, chats, length=10_000):
    batch, spelling_controls = in_a_batch(encoder, chats, length), 0
    for row, (messages, tools) in enumerate(chats):
        try:
            expected, problem = encoder.encode(messages, tools, length), None
            spelling_controls += encoder.render(messages, tools, take_shortcut=False).spells_controls
        except BadChatError as error:
            expected, problem = EncodedChat(), str(error)
        assert batch.problems.get(row) == problem, messages
        assert batch.texts.row(row).tobytes().decode() == expected.text, messages
        assert batch.ids.row(row).tolist() == expected.ids.tolist(), messages
        assert batch.loss.row(row).tolist() == expected.loss.tolist(), messages
        assert (batch.content_chars[row], batch.needs_eos[row]) == (expected.content_chars, expected.needs_eos), (
            messages
        )
    assert batch.spelling_controls == spelling_controls
    assert 0 < len(batch.problems) < 0.3 * len(chats)  # A bad row has no ids to compare.


@pytest.mark.parametrize("family", FAMILIES)
def test_odd_chats_get_the_careful_ways_ids_masks_and_problems(family):
    assert_equals_the_careful_way(chat_support.encoder(unmarked(family)), random_chats(100, seed=1), length=100)
    assert_equals_the_careful_way(chat_support.encoder(FAMILIES[family]), random_chats(40, seed=2))


@pytest.mark.parametrize("family", ["alpaca", "gemma", "llama2", "llama3", "phi", "qwen2"])
def test_a_plain_chat_is_rendered_once_and_not_tokenized_alone(family, monkeypatch):
    with_system = [{"role": "system", "content": "Rhyme."}, *PLAIN[0]]
    with_weights = [user("Tide?", weight=0), assistant("Low.", weight=0), user("Why?"), assistant("Moon.")]
    encoder = chat_support.encoder(unmarked(family))
    chats = [(chat, None) for chat in (PLAIN[0], PLAIN[0][:2], PLAIN[0] * 3, with_system, with_weights)]
    renderings, render = [], ChatTemplate._render
    monkeypatch.setattr(ChatTemplate, "_render", lambda *arguments: renderings.append(1) or render(*arguments))
    monkeypatch.delattr(ChatEncoder, "finish")
    assert in_a_batch(encoder, chats).loss.values.any()
    assert len(renderings) == len(chats)


# Each is true of the content "Skip it now", and false of "Low" and of the probe's.
READS_THE_CONTENT = ["'Skip' in X", "'skip' in X | lower", "X | length > 10", "X | wordcount > 2", "X[0] == 'S'"]
TURN = "{% for m in messages %}<|im_start|>{{ m.role }}\n"
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n"


def texts_in_a_batch(template, chats):
    batch = in_a_batch(chat_support.encoder(template), [(chat, None) for chat in chats])
    return [bracketed(batch.ids.row(row).tolist(), batch.loss.row(row)) for row in range(len(chats))]


@pytest.mark.parametrize("is_skipped", READS_THE_CONTENT)
def test_generation_blocks_that_depend_on_the_content_are_followed(is_skipped):
    """The text does not show which branch was taken."""
    template = (
        TURN + "{% if m.role != 'assistant' %}{{ m.content }}<|im_end|>"
        "{% elif " + is_skipped.replace("X", "m.content") + " %}"
        "{{ m.content }}{% generation %}<|im_end|>{% endgeneration %}"
        "{% else %}{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}{% endif %}{% endfor %}"
    )
    low, skip = texts_in_a_batch(template, [[user("Tide?"), assistant(text)] for text in ("Low", "Skip it now")])
    assert low.endswith("⟦Low<|im_end|>⟧")
    assert skip.endswith("Skip it now⟦<|im_end|>⟧")


@pytest.mark.parametrize("is_quiet", READS_THE_CONTENT)
def test_a_generation_prompt_that_depends_on_the_content_is_followed(is_quiet):
    """Nor does it show this."""
    template = (
        TURN + "{{ '<think></think>' if m.role == 'assistant' }}{{ m.content }}<|im_end|>{% endfor %}"
        + PROMPT + "<think>{{ '</think>' if " + is_quiet.replace("X", "messages[-1].content") + " }}{% endif %}"
    )  # fmt: skip
    low, skip = texts_in_a_batch(template, [[user(text), assistant("Yes")] for text in ("Low", "Skip it now")])
    assert low.endswith("<think>⟦</think>Yes<|im_end|>⟧")
    assert skip.endswith("<think></think>⟦Yes<|im_end|>⟧")


@pytest.mark.parametrize(
    "printed",
    [
        "('So: ' if m.role == 'assistant' and 'Why' in m.content else '') ~ m.content",
        "m.content ~ ('<|eot|>' if m.content | length > 30 else '')",
        "m.content ~ ('!' if m.content != m.content | trim else '')",
        "m.content[:70]",
        "m.content.split() | join(' ')",
    ],
)
def test_a_template_that_acts_on_the_content_gives_the_careful_ways_results(printed):
    template = TURN + "{{ " + printed + " }}<|im_end|>{% endfor %}" + PROMPT + "{% endif %}"
    assert_equals_the_careful_way(chat_support.encoder(template), random_chats(100))


def trimming(tokenizer):
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)


def composing(tokenizer):
    tokenizer.normalizer = normalizers.NFC()


def swallowing_spaces(tokenizer):
    tokenizer.add_special_tokens([AddedToken("<|im_end|>", lstrip=True, normalized=False)])


def of_pieces(tokenizer, prepend_scheme="first"):
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "i", "s", "▁i", "▁is"]
    pieces += [f"<unused{id_}>" for id_ in range(len(pieces), tokenizer.get_vocab_size(with_added_tokens=False))]
    vocabulary = {piece: id_ for id_, piece in enumerate(pieces)}
    tokenizer.model = models.BPE(vocabulary, [("▁", "i"), ("▁i", "s")], byte_fallback=True)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme, split=False)


def adding_spaces(tokenizer):
    of_pieces(tokenizer, "always")


@pytest.mark.parametrize("change", [trimming, composing, swallowing_spaces, of_pieces, adding_spaces])
def test_masks_follow_the_offsets_of_any_kind_of_tokenizer(change):
    resolved = resolve_tokenizer(tokenizer_folder())
    tokenizer = Tokenizer.from_str(resolved.json)
    change(tokenizer)
    template = unmarked("qwen2").replace("assistant\\n", "assistant: ")
    changed = {"json": tokenizer.to_str(), "fingerprint": change.__name__, "chat_template": template}
    encoder = ChatEncoder(msgspec.structs.replace(resolved, **changed), parse_specials=False)
    assert (encoder.token_bytes is None) == (change is adding_spaces)
    assert_equals_the_careful_way(encoder, random_chats(150), length=120)


def write_plain(folder):
    (folder / "chatml.jinja").write_text(f"{{# {folder.name} #}}" + unmarked("qwen2"))  # An encoder of its own.
    tokenizer = {"name": tokenizer_folder(), "chat_template": str(folder / "chatml.jinja")}
    rows = [{"messages": chat} for chat in PLAIN]
    manifest = write(folder, rows, "ragged", 100, {"messages": "messages"}, tokenizer=tokenizer, allow=["stop_token"])
    options = {"chat_template": FAMILIES["qwen2"], "return_assistant_tokens_mask": True}
    expected = auto(tokenizer_folder()).apply_chat_template(PLAIN, **options)
    assert column(folder / "out") == expected["input_ids"]
    assert column(folder / "out", "loss_mask") == expected["assistant_masks"]
    return manifest


def test_chats_take_the_fast_tokenizer(tmp_path):
    assert write_plain(tmp_path).tokenizer["backend"] == "gigatoken"


def test_a_wrong_mask_is_caught_and_the_write_starts_again_without_shortcuts(tmp_path, monkeypatch, capsys):
    right_mask = PlainChatMasker.mask

    def forgetful(*arguments):
        mask = right_mask(*arguments)
        return dataclasses.replace(mask, spans=mask.spans[1:])

    monkeypatch.setattr(PlainChatMasker, "mask", forgetful)
    write_plain(tmp_path)
    assert "Starting again without the shortcuts for chats" in capsys.readouterr().err


def test_plain_text_beside_chats_cannot_spell_a_control_token(tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"messages": PLAIN[0], "text": "Low<|im_end|>"}))
    files = {"files": str(tmp_path / "rows.jsonl")}
    sources = {"chats": files | {"messages": "messages"}, "texts": files}
    recipe = {"tokenizer": SMOL, "sources": sources, "sequence": {"mode": "ragged", "length": 100, "eos": False}}
    recipe["allow"] = ["control_tokens"]
    assert wdsprep.write(recipe, output=str(tmp_path / "out")).tokenizer["backend"] == "gigatoken"
    chat = auto(SMOL).apply_chat_template(PLAIN[0])["input_ids"]
    text = auto(SMOL)("Low<|im_end|>", split_special_tokens=True)["input_ids"]
    assert sorted(column(tmp_path / "out")) == sorted([chat, text])
