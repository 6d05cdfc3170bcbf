"""Makes sure that each tensor of the base checkpoint is used, or known to be unneeded."""

import logging
import re

from adapter_commons.errors import StartupError, quote_some
from adapter_commons.identity.checkpoint import Checkpoint
from adapter_server.bridge.frontend.rpc import EngineWorkers

logger = logging.getLogger(__name__)
# Tables that every library computes anew, attention's masks, and heads that only draft tokens.
_UNNEEDED = re.compile(r"inv_freq|(cos|sin)_cached|\.(masked_bias|attn\.bias)$|(^|\.)mtp[._]")


async def check_weights_are_used(workers: EngineWorkers, checkpoint: Checkpoint) -> None:
    config = workers.engine.vllm_config
    # An expert is read only by the rank that holds it, and only one engine's ranks reply.
    unread = set.intersection(*map(set, await workers.engine.collective_rpc("unread_weights")))
    if config.parallel_config.data_parallel_size > 1:
        unread = {name for name in unread if ".experts." not in name}
    if needed := set(filter(checkpoint.is_needed_for_text, unread)):
        raise StartupError(
            f"vLLM's {config.model_config.architecture} has no place for {quote_some(needed)}, "
            "which Transformers uses; restart with --model-impl transformers"
        )
    depth = config.model_config.get_total_num_hidden_layers()
    unknown = {
        name
        for name in unread
        if not (_UNNEEDED.search(name) or checkpoint.has_place_for(name))
        if not ((layer := re.search(r"\.layers\.(\d+)\.", name)) and int(layer[1]) >= depth)
    }
    if unknown:
        logger.warning("The model's files hold %s, which vLLM does not use", quote_some(unknown))
