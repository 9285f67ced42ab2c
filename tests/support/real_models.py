"""Large public models, which a mirror of the Hub may lack. Small ones with random weights run the same code."""

import functools

import pytest
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError

ALBERT = "albert/albert-base-v2"
SIGLIP = "google/siglip-base-patch16-224"
SIGLIP_2 = "google/siglip2-base-patch16-224"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
WHISPER = "openai/whisper-tiny"
_ATTEMPTS = 3  # A mirror can name a commit that it does not hold yet.


@functools.cache
def folder_or_skip(name, with_weights=True):
    """The model's local folder. The test is skipped, and says why, if the Hub does not give it."""
    patterns = ["*.json", "*.txt", "*.model", *(["*.safetensors"] if with_weights else [])]
    for _ in range(_ATTEMPTS):
        try:
            return snapshot_download(name, allow_patterns=patterns)
        except (HfHubHTTPError, FileNotFoundError) as error:
            refusal = str(error).strip().partition("\n")[0]
    return pytest.skip(f"the Hub does not give {name}: {refusal}")
