# Five-sentence stories as a prompt and a target. It needs `pip install pysbd`. See docs/workflows/prompt_and_target.md.
tokenizer: openai-community/gpt2
sources:
  stories:
    files: ../data/rocstories  # CSV, TSV, JSONL, or text with one story a line.
    map: {fn: "stories.py:split", args: {prompt: 2, target: 3}}  # Counts of sentences.
    prompt: "{prompt}"
    target: "{target}"
holdout: 0.1
# For a causal model, remove prompt_length and eos, and write target: " {target}", so that one runs into the other.
sequence: {mode: pad, length: 96, prompt_length: 40, eos: false}
shuffle: [train]
output: ../out/rocstories
