"""Images: opening, checking, converting and decoding them."""
