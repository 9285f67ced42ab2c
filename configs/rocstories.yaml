# Five-sentence stories as a prompt and a target. The loader's labels are -100 everywhere but on the target.
#
#   pip install pysbd   # It splits sentences for stories.py.
#   wdsprep write configs/rocstories.yaml --set sources.stories.files=/data/rocstories --set limit.train=20000
#
# stories.py lists the columns in which it finds a story. The Story Cloze files have `test` in their names, so to train on
# a folder that has them, add --set allow=held_out_files.

tokenizer: openai-community/gpt2
sources:
  stories:
    files: ../data/rocstories  # CSV, TSV, JSONL, or text with one story a line.
    map: {fn: "stories.py:split", args: {prompt: 2, target: 3}}  # Counts of sentences.
    prompt: "{prompt}"
    target: "{target}"
holdout: 0.1  # limit.train applies after it, and so never changes validation.
# Each half is truncated and padded in slots of its own, and prompt_token_len and target_token_len hold their lengths:
#   input_ids       prompt ... pad ... | target ... pad ...
#   attention_mask  1 ...      0 ...   | 1 ...      0 ...
# A causal model wants the two adjacent, and an eos: remove prompt_length and eos, and write target: " {target}".
sequence: {mode: pad, length: 96, prompt_length: 40, eos: false}
shuffle: [train]  # Validation stays in file order.
output: ../out/rocstories
