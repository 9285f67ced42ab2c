import functools
import http.server
import pydoc_data.topics
import threading

import pytest

from tests.workflows.support import Written, tokenizer_of

TEXT = "\n\n".join(pydoc_data.topics.topics.values())[:60_000]


def ids_of(text):
    return tokenizer_of("EleutherAI/pythia-70m")(text)["input_ids"]


def slowly(text, length=32):
    ids = ids_of(text)
    return [(ids[at : at + length], ids[at + 1 : at + length + 1]) for at in range(0, len(ids) - length, length)]


def samples(tmp_path, text, overrides=None, **options):
    from train_io import Loader

    (tmp_path / "input.txt").write_text(text, encoding="utf-8")
    changes = {"sources.text.files": str(tmp_path / "input.txt")} | (overrides or {})
    Written("tiny_shakespeare.yaml", tmp_path / "out", changes, **options)
    batches = Loader(str(tmp_path / "out"), batch_size=64, shuffle=False)
    return [
        pair for batch in batches for pair in zip(batch["input_ids"].tolist(), batch["targets"].tolist(), strict=True)
    ]


@pytest.fixture
def server(tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_text_from_a_url_gives_the_windows_of_tokenizing_it_whole(tmp_path, server):
    assert samples(tmp_path, TEXT, {"sources.text.files": f"{server}/input.txt"}) == slowly(TEXT)


@pytest.mark.parametrize(("tokens", "rows"), [(96, 2), (97, 3)])
def test_no_target_is_short_when_the_length_divides_the_count(tmp_path, tokens, rows):
    text = "".join([" one", " two", " three", " four", " five"][number % 5] for number in range(tokens))
    assert len(ids_of(text)) == tokens and len(slowly(text)) == rows
    assert samples(tmp_path, text) == slowly(text)


def test_characters_can_be_capped(tmp_path):
    assert samples(tmp_path, TEXT, {"sources.text.max_chars": 1000}) == slowly(TEXT[:1000])


def test_samples_can_be_capped(tmp_path):
    assert samples(tmp_path, TEXT, limit=5) == slowly(TEXT)[:5]


def test_the_text_is_tokenized_in_pieces_and_never_held_whole(tmp_path, small_units, monkeypatch):
    from wdsprep.stages import long_documents

    encode_pieces = long_documents.encode_pieces

    def watched(encode, reference, chunks, *rest):
        chunks = list(chunks)
        with (tmp_path / "sizes").open("a") as log:  # This runs in a worker process.
            print(sum(map(len, chunks)), file=log)
        return encode_pieces(encode, reference, iter(chunks), *rest)

    monkeypatch.setattr(long_documents, "encode_pieces", watched)
    assert samples(tmp_path, TEXT) == slowly(TEXT)
    sizes = list(map(int, (tmp_path / "sizes").read_text().split()))
    assert sum(sizes) == len(TEXT) > 2 * max(sizes)
