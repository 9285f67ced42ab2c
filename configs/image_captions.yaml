# Web images with the captions that match them, for contrastive training.
#
#   img2dataset --url_list urls.parquet --input_format parquet --url_col url --caption_col caption \
#       --output_format webdataset --output_folder data/photos --image_size 256 --resize_mode keep_ratio
#   wdsprep write configs/image_captions.yaml
#   wdsprep preview configs/matching_pairs.yaml --set base=../out/image_captions   # What each threshold keeps.
#   wdsprep write configs/matching_pairs.yaml --set base=../out/image_captions
#   torchrun --standalone --nproc-per-node 2 examples/train_contrastive.py out/matching_pairs out/towers.pt
#
# Embedding is the costly part, and happens once, here. The second recipe only chooses rows. For captions that you
# trust, add --set embed=null, and train on out/image_captions. For tars elsewhere, add
# --set 'sources.web.shards=/data/cc3m/*.tar'.

tokenizer: openai/clip-vit-base-patch32
sources:
  web: {shards: "../data/photos/*.tar", text: "{txt}", on_error: skip}  # Broken images are dropped.
sequence: {mode: pad, length: 77}
keep:
  photo: {image: "{jpg}", max_side: 512}  # Its own bytes, unless a side is longer.
embed:
  clip_embedding: {model: openai/clip-vit-base-patch32, precision: half}
  image_embedding: {model: openai/clip-vit-base-patch32, image: "{jpg}", precision: half}
dedup: true
holdout: 0.01  # The example needs a validation split, so raise it for a few hundred images.
output: ../out/image_captions

# For a folder of images with a metadata.jsonl of file_name and caption, replace these keys:
#
#   sources:
#     photos: {files: ../data/photos/metadata.jsonl, text: "{caption}", on_error: skip}
#   keep:
#     photo: {image: "{file_name}", max_side: 512}
#   embed:
#     clip_embedding: {model: openai/clip-vit-base-patch32, precision: half}
#     image_embedding: {model: openai/clip-vit-base-patch32, image: "{file_name}", precision: half}
