"""Names for the plain values that every layer passes around."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
Label = int | str
Record = dict[str, Any]  # what a run keeps of one task: its decision, sizes and timings
