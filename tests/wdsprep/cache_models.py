"""Fetch what the cluster tests need, since they run without a network."""

from tests.wdsprep.support import GPT2, auto
from wdsprep.embedding.embedders import TextEmbedder
from wdsprep.embedding.text_models import describe_text_model
from wdsprep.recipe.schema import Embed
from wdsprep.tokenizing.resolve import resolve_tokenizer

if __name__ == "__main__":
    resolve_tokenizer(GPT2)
    auto(GPT2)
    TextEmbedder(describe_text_model(Embed(model="sentence-transformers/all-MiniLM-L6-v2")), "cpu")
