"""What a write stores, and where: scratch files, tars and the output folder."""
