# The rows of clip_vectors.yaml whose caption matches their image. It stores only a bit for each row.
#
#   wdsprep preview configs/matching_pairs.yaml   # What each threshold keeps, and pairs on both sides of this one.
#   wdsprep write configs/matching_pairs.yaml
#   python examples/train_prior.py out/matching_pairs out/prior.pt
#
# To try another threshold, add --set filter.similarity.min=0.3 --overwrite. To leave out small images too, by what
# img2dataset recorded, add --set filter.where.json.original_width.min=256.

base: ../out/clip_vectors
filter: {similarity: {of: [clip_embedding, image_embedding], min: 0.28}}
output: ../out/matching_pairs
