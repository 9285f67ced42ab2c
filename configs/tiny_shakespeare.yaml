# One long text, cut into rows with next-token targets. See docs/workflows/long_text.md.
tokenizer: EleutherAI/pythia-70m  # The GPT-NeoX tokenizer.
sources:
  text:
    files: https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt
    document: file
sequence: {mode: pack, length: 32, targets: true, eos: false}
shuffle: false  # The loader shuffles the rows.
output: ../out/tiny_shakespeare
