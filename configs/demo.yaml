tokenizer: openai-community/gpt2
sources:
  reference: {files: ../out/demo.jsonl}
sequence: {mode: pack, length: 64}
output: ../out/demo
