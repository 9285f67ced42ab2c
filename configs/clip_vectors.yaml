# CLIP vectors for tars that another tool wrote, such as img2dataset. The tars are neither changed nor copied.
#
#   wdsprep index 'data/photos/*.tar' -o out/photos
#   wdsprep write configs/clip_vectors.yaml
#
# Then choose the rows with matching_pairs.yaml, which embeds nothing again.

base: {url: ../out/photos, on_error: skip}  # Broken images are dropped.
embed:
  clip_embedding: {model: openai/clip-vit-base-patch32, text: "{txt}", precision: half, dtype: float16}
  image_embedding: {model: openai/clip-vit-base-patch32, image: "{jpg}", precision: half, dtype: float16}
output: ../out/clip_vectors
