# A better and a worse answer to each prompt, for direct preference optimization (DPO).
#
#   wdsprep write configs/preferences.yaml
#   python examples/train_dpo.py out/preferences out/dpo   # It needs wdsprep[accelerate].
#
# TRL's DPOTrainer takes the Loader too; see docs/trainers.md.
#
# A batch has input_ids, attention_mask and labels for the chosen chat, and rejected, rejected_attention_mask and
# rejected_labels for the other. Labels are -100 but on the answer and its stop token, also on earlier answers that both
# chats share. A pair whose two answers are the same is kept, and teaches nothing.

tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
sources:
  train: {hf: HuggingFaceH4/ultrafeedback_binarized, split: train_prefs, messages: chosen}
  validation: {hf: HuggingFaceH4/ultrafeedback_binarized, split: test_prefs, messages: chosen, into: validation}
keep:
  rejected: {tokens: {messages: rejected}}
sequence: {mode: ragged, length: 1024, overflow: drop}  # A cut answer is not the one that was judged.
dedup: true  # A copy is a pair in which both chats are the same as in another.
output: ../out/preferences

# For TRL's layout, in which prompt, chosen and rejected are each a list of messages, replace or add these keys. holdout
# goes by the prompt, so all its pairs land in one split.
#
#   sources:
#     pairs: {files: ../data/pairs.jsonl, messages: [prompt, chosen]}
#   keep:
#     rejected: {tokens: {messages: [prompt, rejected]}}
#   holdout: 0.05
#
# Where the three are plain texts, and no chat template is wanted:
#
#   sources:
#     pairs: {files: ../data/pairs.jsonl, prompt: "{prompt}", target: " {chosen}"}
#   keep:
#     rejected: {tokens: {prompt: "{prompt}", target: " {rejected}"}}
#   holdout: 0.05
