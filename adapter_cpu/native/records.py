"""What Python tells the compiled stages: one record for each stage, and one for the call."""

from enum import IntEnum

import numpy as np


class Op(IntEnum):
    """x and y are float32, unless an op says otherwise or a stage `narrows`."""

    # x has the model's dtype.
    WIDEN = 0
    COPY = 1
    # These four take x in the model's `row_dtype`. The products add the LoRAs of the `parts` that
    # start at `first_part`, which must have been shrunk.
    SHRINK = 2
    # `y = x @ weight.T + bias`, or `y +=`. Only for the second may the bias be null.
    PRODUCT = 3
    ADD_PRODUCT = 4
    # y is SiLU of the product's first half times its second half, in `row_dtype`.
    GATED_PRODUCT = 5
    # These two act on the `parts` heads of a row, which start at `first_part`.
    NORM = 6
    ROTATE = 7
    # Of the layer `first_part`. x has the queries, keys and values, y is in `row_dtype`, and
    # `weight` is attention's `STEP`.
    STORE = 8
    ATTEND = 9


# A row of x has `inputs` columns, and one of y has `outputs`. A head has `head` of them.
# If a stage `narrows`, y has the model's dtype.
_FIELDS = ("op", "x", "y", "inputs", "outputs", "weight", "bias", "first_part", "parts", "head")
STAGE = np.dtype([*((name, np.int64) for name in (*_FIELDS, "narrows")), ("epsilon", np.float64)])

# `counters` has a zero for each of the `count` stages. The products take `height` rows as a block.
# `tokens` is as in a `Plan`, `adapted` of them, in the order of their blocks, which start at
# `bounds`. `lows` has room for `[adapted, MOST_PARTS, rank]` in float32.
_CALL_FIELDS = (
    *("stages", "count", "counters", "rows", "height", "positions"),
    *("tokens", "adapted", "bounds", "lows", "rank"),
)
CALL = np.dtype([(name, np.int64) for name in _CALL_FIELDS])
