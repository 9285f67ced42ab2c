# The CLIP embedding of an English sentence beside its Vietnamese tokens.
#
#   wdsprep write configs/clip_translation.yaml
#   python examples/train_clip_conditioned.py out/clip_translation
#
# The example trains a small GPT whose first position is the embedding. It ends by printing the loss with each row's
# own embedding and with another row's: the gap shows that the model uses it.

tokenizer: {name: imthanhlv/gpt2news, pad_token: "<pad>"}  # A tokenizer without that token is an error.
sources:
  pairs:
    hf: IWSLT/mt_eng_vietnamese
    config: iwslt2015-en-vi
    revision: refs/convert/parquet  # The main branch is reported to hold only a script.
    split: train
    clean: [html, punctuation_spaces]  # `He said &quot; go &quot; .` becomes `He said "go".`
    text: "{translation.vi}"  # A pair with a blank side is dropped.
filter: {vocab_size: 50256}  # The rows of the model's embedding table. A pair with a higher id is dropped.
sequence: {mode: pad, length: 128}
embed:  # 512 floats, projected and not normalised. English of over CLIP's 77 tokens drops the pair.
  clip_embedding: {model: openai/clip-vit-base-patch32, text: "{translation.en}", overflow: drop, precision: half}
keep: {en: "{translation.en}", vi: "{translation.vi}"}  # So that `wdsprep show` traces a row to its pair.
output: ../out/clip_translation
