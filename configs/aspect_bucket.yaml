# The rows of text_to_image.yaml whose latents have one shape, so that the loader gives them as one tensor.

base: ../out/text_to_image
filter: {where: {vae_bucket: 0}}
output: ../out/bucket-0
