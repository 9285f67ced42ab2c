# WikiText-103, one line a row.
#
#   wdsprep write configs/wikitext.yaml
#   HF_HUB_OFFLINE=1 wdsprep write configs/wikitext.yaml -o out/again   # From the cache.

tokenizer: openai-community/gpt2
sources:
  train: {hf: Salesforce/wikitext, config: wikitext-103-raw-v1, split: train}
  validation: {hf: Salesforce/wikitext, config: wikitext-103-raw-v1, split: validation, into: validation}
filter: {min_chars: 11}  # Once stripped.
limit: {train: 50000}  # Of the lines that pass the filter.
sequence: {mode: pad, length: 128, overflow: truncate}
shuffle: [train]
output: ../out/wikitext
