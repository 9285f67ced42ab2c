# Flat arrays of tokens, cut into rows with next-token targets. See docs/workflows/token_files.md.
sources:
  train: {tokens: "../data/tokens/*train*.npy"}
  validation: {tokens: "../data/tokens/*val*.npy", into: validation}
sequence: {mode: pack, length: 1024, targets: true}
shuffle: false  # The files join in order, and the loader shuffles the rows.
output: ../out/token_files
