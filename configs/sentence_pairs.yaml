# Does a premise imply a hypothesis? MNLI, as BERT takes it: [CLS] premise [SEP] hypothesis [SEP], with token_type_ids.
#
#   wdsprep write configs/sentence_pairs.yaml
#   python examples/train_classifier.py out/sentence_pairs out/bert   # It needs wdsprep[trainer].
#
# For another encoder, change `tokenizer` and the example's --model together.

tokenizer: google-bert/bert-base-uncased
sources:
  train: {hf: nyu-mll/glue, config: mnli, split: train, text: "{premise}", pair: "{hypothesis}"}
  validation:
    hf: nyu-mll/glue
    config: mnli
    split: validation_matched
    text: "{premise}"
    pair: "{hypothesis}"
    into: validation
keep:  # `classes` tells the example how many there are, and makes any other value a bad row.
  labels: {number: "{label}", classes: [0, 1, 2]}  # Entailment, neutral and contradiction.
sequence: {mode: ragged, length: 128}  # The longer text is cut first.
output: ../out/sentence_pairs

# For a table whose label is a name, replace or add these keys. holdout goes by `text`, so all answers to a question land
# in one split.
#
#   sources:
#     pairs: {files: ../data/pairs.csv, text: "{question}", pair: "{answer}"}
#   keep:
#     labels: {number: "{label}", classes: [wrong, right]}
#   holdout: 0.1
