# Chats with any number of images, for SmolVLM. Each line of data/chats/chats.jsonl has a path for each image part:
#
#   {"images": ["photos/1.jpg"], "messages": [
#       {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is this?"}]},
#       {"role": "assistant", "content": [{"type": "text", "text": "A lighthouse."}]}]}
#
#   wdsprep write configs/image_chats.yaml
#   python examples/train_image_chats.py out/image_chats out/smolvlm   # It needs wdsprep[trainer].
#
# It has no tokenizer, as an image's tokens are up to the model's processor. That runs in the loader's workers.

sources:
  chats: {files: ../data/chats/chats.jsonl}
keep:
  messages: "{messages}"  # As JSON.
  images: {images: "{images}", max_side: 2048}  # The processor would shrink larger ones to that.
dedup: true  # A copy has the same images and messages.
holdout: 0.05  # It goes by the first image, so all chats about that land in one split.
output: ../out/image_chats
