"""How the engine tells the API process why it ended a request with an error."""

OVERFLOW = "adapter_server.overflow"
BAD_GRAMMAR = "adapter_server.bad_grammar"
# The grammar allows none of the tokens that the request's other fields leave.
DEAD_END = "adapter_server.dead_end"
