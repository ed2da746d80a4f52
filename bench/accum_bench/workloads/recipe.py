"""All that a rank needs to build a workload's model and batches."""

from pydantic import BaseModel

from accum_bench.data.rows import Row
from accum_bench.suite import BuiltinModel


class Recipe(BaseModel):
    model: BuiltinModel | str
    max_length: int
    rows: list[Row]
