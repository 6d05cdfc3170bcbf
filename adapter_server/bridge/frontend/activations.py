"""Checks a query against the model and the limits, and has the workers answer it."""

import asyncio
from dataclasses import asdict
from functools import partial

import safetensors.torch
import torch

from adapter_commons.admission.limits import Limits
from adapter_commons.errors import RequestError, UnavailableError
from adapter_commons.identity.adapter import Selection
from adapter_server.activations.query import Activations, Job, Output, Query, tensor_key
from adapter_server.bridge.frontend.generation.vocabulary import Vocabularies
from adapter_server.bridge.frontend.rpc import EngineWorkers
from adapter_server.bridge.frontend.text.bounds import most_characters
from adapter_server.bridge.messages import stamps_for
from adapter_server.serving.lease import Lease
from adapter_server.serving.records import Run

# What a decoder layer returns differs between vLLM's models. These are tested.
MODEL_TYPES = ("bloom", "gemma", "gemma2", "gpt2", "llama", "mistral", "qwen2", "qwen3")


class ActivationService:
    def __init__(self, workers: EngineWorkers, limits: Limits, vocabularies: Vocabularies) -> None:
        self._vocabularies = vocabularies
        self._engine, self._workers, self._limits = workers.engine, workers, limits
        self._config = workers.engine.model_config
        # One at a time, so that steps run in between and replies do not pile up.
        self._turn = asyncio.Lock()

    async def compute(self, lease: Lease, query: Query, bytes_per_value: int = 4) -> Activations:
        layers, outputs = sorted(set(query.layers)), list(dict.fromkeys(query.outputs))
        self._check_layers(layers)
        token_ids = await self._vocabularies.threads.run(self._token_ids, query.prompt, lease)
        self._check_size(len(token_ids), len(layers), outputs, bytes_per_value)
        self._check_awake()
        async with lease.running(), self._turn:
            self._check_awake()
            job = self._job(lease.selection_for(token_ids), token_ids, layers, outputs)
            try:
                replies = await self._engine.collective_rpc("activations", args=(asdict(job),))
            except Exception as error:  # vLLM passes a worker's error on as a plain Exception.
                raise UnavailableError(
                    "a worker could not compute them; try fewer tokens, and see the server's log"
                ) from error
        lease.account.runs.append(partial(Run, len(token_ids)))
        lease.account.billed_to = None
        ranks = await asyncio.to_thread(lambda: [safetensors.torch.load(r) for r in replies])

        if not await asyncio.to_thread(_are_finite, ranks):
            raise lease.overflow(has_own_rows=False)

        def whole(key: str) -> torch.Tensor:
            return torch.cat([tensors[key] for tensors in ranks if key in tensors])

        return Activations(
            token_ids,
            {at: {str(name): whole(tensor_key(at, name)) for name in outputs} for at in layers},
        )

    def _check_awake(self) -> None:
        if not self._workers.awake.is_set():
            raise UnavailableError("the engine is asleep; wake it with POST /wake_up")

    def _check_layers(self, layers: list[int]) -> None:
        if (model_type := self._config.hf_text_config.model_type) not in MODEL_TYPES:
            raise RequestError(
                f"activations are proven for {', '.join(MODEL_TYPES)}, and not for {model_type}; "
                "take them from Transformers"
            )
        if layers[-1] >= (count := self._config.get_total_num_hidden_layers()):
            raise RequestError(
                f"the model has no layer {layers[-1]}; name some of 0 to {count - 1}"
            )

    def _token_ids(self, prompt: str | list[int], lease: Lease) -> list[int]:
        own = self._vocabularies.of(lease)
        room = self._config.max_model_len - lease.selection.virtual_tokens
        limit = min(self._limits.max_activation_tokens, room)
        if isinstance(prompt, str) and prompt:
            if self._config.skip_tokenizer_init:
                raise RequestError("this server has no tokenizer; send token ids")
            tokenizer = own.renderer.get_tokenizer()
            if len(prompt) <= most_characters(tokenizer, limit):
                prompt = tokenizer.encode(prompt)
        if len(prompt) > limit:
            flag = "--max-model-len" if limit == room else "--max-activation-tokens"
            raise RequestError(f"the prompt is over {limit} tokens; shorten it, or raise {flag}")
        if not prompt:
            raise RequestError("the prompt is empty; send at least one token")
        assert isinstance(prompt, list)
        if max(prompt) >= (vocabulary := own.model_config.get_vocab_size()):
            raise RequestError(f"the vocabulary ends at {vocabulary - 1}; leave {max(prompt)} out")
        return prompt

    def _check_size(
        self, tokens: int, layers: int, outputs: list[Output], value_bytes: int
    ) -> None:
        heads = self._config.hf_text_config.num_attention_heads
        width = self._config.get_hidden_size()
        per_token = (
            heads * tokens if name is Output.ATTENTION_WEIGHTS else width for name in outputs
        )
        size = sum(per_token) * tokens * layers * value_bytes
        if size > (limit := self._limits.max_activation_bytes):
            smaller = ", take safetensors" if value_bytes > 4 else ""
            raise RequestError(
                f"the reply would take {size} bytes, over the limit of {limit}; ask for fewer "
                f"layers, outputs or tokens{smaller}, or raise --max-activation-mib"
            )

    def _job(
        self, selection: Selection, token_ids: list[int], layers: list[int], outputs: list[Output]
    ) -> Job:
        lora = self._workers.lora_request(selection)
        return Job(
            token_ids,
            layers,
            [output.value for output in outputs],
            selection.virtual_tokens,
            stamps_for(selection),
            (lora.lora_name, lora.lora_int_id, lora.lora_path) if lora else None,
        )


def _are_finite(ranks: list[dict[str, torch.Tensor]]) -> bool:
    return all(tensor.isfinite().all() for tensors in ranks for tensor in tensors.values())
