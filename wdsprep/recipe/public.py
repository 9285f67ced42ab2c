"""A recipe as a manifest records it. A dataset is made to be shared, so nothing here tells of its writer's computer."""

import os
import re
from typing import Any

from train_io.errors import redact
from wdsprep.recipe.layer import LayerRecipe
from wdsprep.recipe.schema import Recipe
from wdsprep.recipe.yaml_text import KeyPath, is_template


def public_recipe(recipe: Recipe | LayerRecipe) -> dict[str, Any]:
    """Without the values of a function's arguments, local folders, URLs' secrets, and the output's URL."""

    def public(value: Any, path: KeyPath) -> Any:
        if path[2:] == ("map", "args") or (path[:1], path[2:]) == (("embed",), ("args",)):
            return dict.fromkeys(value, "(hidden)")
        if isinstance(value, dict):
            return {key: public(item, (*path, key)) for key, item in value.items()}
        if isinstance(value, list):
            return [public(item, (*path, at)) for at, item in enumerate(value)]
        if isinstance(value, str) and is_template(path):
            names_files = isinstance(recipe, Recipe) and ".".join(map(str, path[:2])) in recipe.blob_templates
            return _public_template(value) if names_files else value
        return public_path(value) if isinstance(value, str) and "classes" not in path else value

    return public(recipe.model_dump(mode="json", exclude={"output": {"url"}}, exclude_none=True), ())


def public_path(name: str) -> str:
    """Of a local path only the last part, as in .../train.jsonl. A loaded recipe's are all absolute."""
    path = re.sub(r"^(.*::)?(file|local)://|^.*::(?=/)", "", name)
    return f".../{os.path.basename(path)}" if os.path.isabs(path) and path != "/" else redact(name)


def _public_template(template: str) -> str:
    """A blob's may start with a folder."""
    start, brace, rest = template.partition("{")
    return public_path(start) + brace + rest
