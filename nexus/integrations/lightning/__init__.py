"""Trains with a recipe in Lightning. Importing this package imports Lightning."""

from nexus.integrations._host import require_extra

with require_extra("lightning", "lightning"):
    from nexus.integrations.lightning._module import RecipeModule

__all__ = ["RecipeModule"]
