# One long text, tokenized as one string and cut into rows of L tokens. The file may be larger than memory.
#
#   wdsprep write configs/tiny_shakespeare.yaml
#   wdsprep write configs/tiny_shakespeare.yaml --set sources.text.files=/data/book.txt -o out/book
#
# Row i holds the tokens from i x L on, and train_io gives x, y = batch["input_ids"], batch["targets"]. For a trial,
# --set sources.text.max_chars=100000 caps the characters and --limit 1000 the rows.

tokenizer: EleutherAI/pythia-70m  # The GPT-NeoX tokenizer.
sources:
  text:
    files: https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt
    document: file
# A row stores L + 1 tokens, so every target exists. N tokens give (N - 1) // L rows, and the rest is counted as dropped.
sequence: {mode: pack, length: 32, targets: true, eos: false}
shuffle: false  # The loader shuffles the rows.
output: ../out/tiny_shakespeare
