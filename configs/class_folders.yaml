# Images in a folder for each class, as ImageNet has them: data/pets/train/cat/tom.jpg. It needs no tokenizer.
#
#   wdsprep write configs/class_folders.yaml
#   python examples/train_image_classifier.py out/class_folders out/vit   # It needs wdsprep[trainer].
#
# Under the names jpg and cls, stock webdataset reads the shards too, with .decode("pil").to_tuple("jpg", "cls").
# A `limit` keeps the first files, and so only the first classes.

sources:  # A row for each file. One that is broken, or no image, is dropped.
  train: {files: "../data/pets/train/*/*", format: file, on_error: skip}
  validation: {files: "../data/pets/val/*/*", format: file, on_error: skip, into: validation}
keep:
  jpg: {image: "{path}", max_side: 512}  # Its own bytes, unless a side is longer.
  cls: {number: "{parent}", classes: auto}  # The folders' names, sorted and counted from 0.
dedup: true  # A copy has the bytes of another image. One in validation is the one that stays.
output: ../out/class_folders

# For folders that are not split yet, replace or add these keys:
#
#   sources:
#     photos: {files: "../data/pets/*/*", format: file, on_error: skip}
#   holdout: 0.1
