"""The work that a recipe describes."""

from accum_bench.workloads.recipe import HeadRecipe, Recipe, TextRecipe
from accum_bench.workloads.runtime.base import Work
from accum_bench.workloads.runtime.heads import HeadWork
from accum_bench.workloads.runtime.stored import StoredWork
from accum_bench.workloads.runtime.text import TextWork


def work_of(recipe: Recipe) -> Work:
    if isinstance(recipe, HeadRecipe):
        return HeadWork(recipe)
    return TextWork(recipe) if isinstance(recipe, TextRecipe) else StoredWork(recipe)
