# Flat .npy arrays of tokens, cut into rows with next-token targets. It needs no tokenizer.
#
#   wdsprep write configs/token_files.yaml \
#       --set 'sources.train.tokens=/data/tokens/*train*.npy' --set 'sources.validation.tokens=/data/tokens/*val*.npy'
#
# train_io gives x, y = batch["input_ids"], batch["targets"], and len(loader) counts the batches without reading a shard.

sources:  # For raw .bin files, add dtype: uint16.
  train: {tokens: "../data/tokens/*train*.npy"}
  validation: {tokens: "../data/tokens/*val*.npy", into: validation}
sequence: {mode: pack, length: 1024, targets: true}
# A split's files join in the order of their names, so only the last one's tail is dropped. The loader shuffles the rows.
shuffle: false
output: ../out/token_files
