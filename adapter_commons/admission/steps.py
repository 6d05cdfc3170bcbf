"""Learns from an engine's steps how many sequences one can decode and still be short.

A step's cost depends on the model, the device, the contexts and the options, so it is measured.
"""

import math
import sys

# A short step takes at most this many times the quickest one. That one is about the fixed cost of
# any step, so cutting long steps down to this loses at most that part of the throughput.
_TIMES_THE_QUICKEST = 6
_LEAST_DECODES = 8


class StepTimes:
    def __init__(self) -> None:
        self.decodes = sys.maxsize
        self._quickest, self._ended = math.inf, -math.inf

    def note(self, planned: float, ended: float, decodes: int, *, reads_prompts: bool) -> None:
        """A step may be planned while the one before it is still under way."""
        seconds, self._ended = ended - max(planned, self._ended), ended
        if seconds <= 0:
            return
        self._quickest = min(self._quickest, ended - planned)
        fitting = int(decodes * _TIMES_THE_QUICKEST * self._quickest / seconds)
        if fitting >= decodes:
            self.decodes = max(self.decodes, fitting)
        elif not reads_prompts:
            self.decodes = max(fitting, _LEAST_DECODES)
