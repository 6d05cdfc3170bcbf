"""What a grammar may cost the engine. Its trial and the scheduler both go by this."""

from typing import NamedTuple

# The most that one compiled grammar may keep, and take of a step. So may all of one tenant's.
GRAMMAR_BYTES, MASK_SECONDS = 64 * 2**20, 0.05


class GrammarCost(NamedTuple):
    """What a grammar's trial has found."""

    tenant: str
    # Equal for equal grammars on one tokenizer.
    content: str
    # The bytes that it keeps when compiled, and the CPU time for each token.
    size: int
    seconds: float
    compiles_slowly: bool
