# English to German, for T5. The German is a kept sequence called labels, so model(**batch) trains with no collator.
#
#   wdsprep write configs/translation.yaml
#   python examples/train_translation.py out/translation out/t5   # It needs wdsprep[trainer].
#
# T5's vocabulary is made for English, German, French and Romanian. Other letters become <unk>, and many of those stop the
# write. For another language, change `tokenizer` and the example's --model together.

tokenizer: google-t5/t5-small
sources:
  train:
    hf: Helsinki-NLP/opus-100
    config: de-en
    split: train
    text: "translate English to German: {translation.en}"
  validation:
    hf: Helsinki-NLP/opus-100
    config: de-en
    split: validation
    text: "translate English to German: {translation.en}"
    into: validation
keep:
  labels: {tokens: "{translation.de}"}
sequence: {mode: ragged, length: 128, overflow: drop}  # Once either side is cut, it is no translation of the other.
dedup: true  # A copy has both sides of another pair. One in validation is the one that stays.
output: ../out/translation

# For a table with the columns en and de, replace or add these keys. holdout goes by the English, so all translations of a
# sentence land in one split.
#
#   sources:
#     pairs: {files: ../data/pairs.tsv, text: "translate English to German: {en}"}
#   keep:
#     labels: {tokens: "{de}"}
#   holdout: 0.05
