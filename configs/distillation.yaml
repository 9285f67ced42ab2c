# A teacher's likeliest next tokens for packed rows, so that it runs once and not in every epoch of every student.
#
#   make demo   # For out/demo. Any dataset with the teacher's tokenizer does.
#   wdsprep write configs/distillation.yaml
#   python examples/train_distillation.py out/distillation out/student
#
# Each token takes 6 bytes for each of its k. For packed chats, and for mode: fit, add position_ids to the inputs here
# and pass --apart to the example.

base: ../out/demo
embed:
  teacher:  # The fields teacher_logits and teacher_ids.
    fn: teacher.py:top_k
    args: {model: openai-community/gpt2, k: 32}
    inputs: [input_ids]
    batch_size: 8
output: ../out/distillation
