"""Has vLLM's own gauges tell the truth about adapters."""

from collections.abc import Callable
from typing import Any

from prometheus_client import REGISTRY

from adapter_server.bridge.contract import frontend as patches


class _Queue:
    """Takes the place of the gauge that vLLM sets after each step."""

    def __init__(self, gauge: Any, client: Any, outside: Callable[[], int]) -> None:
        def length() -> int:
            # Without steps, vLLM reports nothing, and all its requests wait.
            is_still = client.pauses.state != "running"
            unfinished: int = client.output_processor.get_num_unfinished_requests()
            return (unfinished if is_still else self._inside) + outside()

        self._inside = 0
        gauge.set_function(length)

    def set(self, length: int) -> None:
        self._inside = length


def mend_stats(client: Any, waiting_for_adapters: Callable[[], int]) -> None:
    for logger in client.logger_manager.stat_loggers if client.logger_manager else ():
        if getattr(logger, "gauge_lora_info", None) is not None:
            REGISTRY.unregister(patches.LORA_METRIC.set(logger, None))
        if gauges := getattr(logger, "gauge_scheduler_waiting", None):
            # They wait for no engine in particular, so the first one counts them.
            first = min(gauges)
            queue = _Queue(gauges[first], client, waiting_for_adapters)
            patches.QUEUE_METRIC.set(logger, gauges | {first: queue})
