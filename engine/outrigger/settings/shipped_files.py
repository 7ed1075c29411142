"""The DeepSpeed files and recipes that come with Outrigger."""

from pathlib import Path

# A wheel carries them inside the package; a checkout has them at its top.
_PACKAGE = Path(__file__).parents[1]
_IS_INSTALLED = (_PACKAGE / "ds_configs").is_dir()
DS_CONFIG_FOLDER = _PACKAGE / "ds_configs" if _IS_INSTALLED else _PACKAGE.parents[1] / "ds_configs"
RECIPE_FOLDER = _PACKAGE / "recipes" if _IS_INSTALLED else _PACKAGE.parents[1] / "launch/recipes"


def shipped_recipes() -> dict[str, Path]:
    return {file.stem: file for file in sorted(RECIPE_FOLDER.glob("*.yaml"))}


def summary(recipe: Path) -> str:
    """Return the comment on a shipped recipe's first line."""
    return recipe.read_text("utf-8").partition("\n")[0].removeprefix("# ")
