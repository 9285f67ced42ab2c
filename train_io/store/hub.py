"""The Hugging Face Hub as a web server. Its fsspec file system reads ahead, and spends API calls on every file."""

import os
from collections.abc import Mapping
from typing import Any


def endpoint(options: Mapping[str, Any] | None = None) -> str:
    """huggingface_hub reads the variable on import, which may precede the loading of `.env`."""
    return ((options or {}).get("endpoint") or os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")


def web_address(url: str, options: Mapping[str, Any]) -> str:
    """hf://datasets/a/b@v1/c.tar gives https://huggingface.co/datasets/a/b/resolve/v1/c.tar."""
    from huggingface_hub import hf_hub_url, parse_hf_uri

    file = parse_hf_uri(url)
    place: dict[str, Any] = {"repo_type": file.type, "revision": file.revision, "endpoint": endpoint(options)}
    return hf_hub_url(file.id, file.path_in_repo, **place)


def authorization(address: str, options: Mapping[str, Any]) -> dict[str, str]:
    """The token goes to the Hub and to no other host. It is looked up for each request, so it may change in a run."""
    if not address.startswith(f"{endpoint(options)}/"):
        return {}
    from huggingface_hub import get_token

    token = options.get("token")
    if token in (None, True):
        token = get_token()
    return {"Authorization": f"Bearer {token}"} if token else {}
