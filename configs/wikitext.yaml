# WikiText-103, one line a row. See docs/workflows/prompt_and_target.md.
tokenizer: openai-community/gpt2
sources:
  train: {hf: Salesforce/wikitext, config: wikitext-103-raw-v1, split: train}
  validation: {hf: Salesforce/wikitext, config: wikitext-103-raw-v1, split: validation, into: validation}
filter: {min_chars: 11}
limit: {train: 50000}
sequence: {mode: pad, length: 128, overflow: truncate}
shuffle: [train]
output: ../out/wikitext
