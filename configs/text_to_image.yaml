# T5's hidden states and a VAE's latents for captioned images, each resized to the nearest of a few aspect ratios.
#
#   pip install diffusers
#   wdsprep index 'data/photos/*.tar' -o out/photos
#   wdsprep write configs/text_to_image.yaml
#   for n in 0 1 2; do wdsprep write configs/aspect_bucket.yaml --set filter.where.vae_bucket=$n -o out/bucket-$n; done
#   python examples/train_text_to_image.py out/unet out/bucket-*
#
# The base may also be out/matching_pairs, so that only the images that match their captions are encoded.

base: {url: ../out/photos, on_error: skip}  # Broken images are dropped.
embed:
  t5:  # Each caption's own tokens, without padding.
    fn: text_to_image.py:text_encoder
    args: {model: google-t5/t5-small, max_tokens: 128}
    inputs: [txt]
  vae:  # The fields vae_latent and vae_bucket.
    fn: text_to_image.py:image_encoder
    args: {model: stabilityai/sd-vae-ft-mse}
    inputs: [jpg]
    sample_transform: text_to_image.py:fit_to_bucket
    batch_size: 16
output: ../out/text_to_image
