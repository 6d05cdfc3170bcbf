"""Runs a classifier. The logprobs of its request's one token carry its logits."""

from collections.abc import Sequence
from dataclasses import dataclass

from vllm.outputs import CompletionOutput

from adapter_commons.errors import RequestError
from adapter_commons.identity.classes import Classes
from adapter_commons.identity.encoding import Framing
from adapter_server.bridge.frontend.reading.cutting import without_padding
from adapter_server.bridge.frontend.reading.inputs import Inputs
from adapter_server.bridge.frontend.reading.runs import run_each
from adapter_server.bridge.frontend.startup.engine import Running
from adapter_server.queries.classification import Classification
from adapter_server.queries.reading import Input, Reading
from adapter_server.serving.lease import Lease
from lora_bridge.classifier.holder import logits_in


@dataclass(frozen=True)
class Classifier:
    running: Running
    lease: Lease

    @property
    def classes(self) -> Classes:
        if not (classes := self.lease.selection.classes):
            remedy = "name an adapter that was trained with task_type='SEQ_CLS'"
            if self.lease.selection.pooling:
                remedy = "send this embedder to POST /v1/embeddings, or to LLM.embed"
            raise RequestError(f"{self.lease.who} is no classifier; {remedy}")
        return classes

    def check_reads(self, given: Input) -> None:
        """A reranker's template would leave any other text out."""
        is_ids = isinstance(given, list) and all(isinstance(each, int) for each in given)
        if self.classes and self.lease.selection.framing and not (is_ids or type(given) is tuple):
            raise RequestError(
                f"{self.lease.who} is a CrossEncoder, which reads pairs of texts; send them to "
                'POST /rerank, or to /classify as in [["query", "document"]]'
            )

    async def classify(
        self, query: Reading, given: Sequence[Input], *, activates: bool = True
    ) -> tuple[list[Classification], int]:
        """Also returns how many tokens it has read."""
        self.check_reads(given[0])
        classes, count = self.classes, len(self.classes.label_names)
        inputs = Inputs(self.running, self.lease, query, self.lease.selection.framing or Framing())
        prompts = [
            without_padding(ids, classes.pad_token_id) for ids in await inputs.tokenize(given)
        ]

        def logits_of(choice: CompletionOutput) -> list[float] | None:
            if not choice.logprobs:
                return None
            return logits_in({at: score.logprob for at, score in choice.logprobs[0].items()}, count)

        answers = await run_each(inputs, prompts, logits_of, logprobs=count + 1)
        found = [
            Classification.of(index, logits, classes, activates=activates)
            for index, logits in enumerate(answers)
        ]
        return found, sum(map(len, prompts))
