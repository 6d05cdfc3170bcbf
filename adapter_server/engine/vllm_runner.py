"""The places where our code runs inside vLLM's model runners, in the worker process."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import compress
from typing import Any

import torch

from adapter_commons.batch import BatchLayout
from adapter_commons.errors import StartupError

# Gets the step's layout, token ids and embeddings, and changes the embeddings in place.
EditEmbeddings = Callable[[BatchLayout, torch.Tensor, torch.Tensor], None]
ScoringContext = Callable[[torch.Tensor], AbstractContextManager[None]]


def after_embedding(runner: Any, edit: EditEmbeddings) -> None:
    """With prompt embeds enabled, a runner embeds each step's tokens into a persistent buffer
    before it calls the model or replays a graph. `edit` runs right after that, so it is never
    compiled or captured, and its rows land after any embedding scale, where PEFT puts them.
    """
    if getattr(runner, "uses_inputs_embeds", False):
        _after_v2_embedding(runner.model_state, edit)
    elif getattr(runner, "enable_prompt_embeds", False):
        _after_v1_embedding(runner, edit)
    else:
        raise StartupError(
            f"vLLM's {type(runner).__name__} has no prompt embeds, which soft prompts need; "
            "use an engine that docs/install.md lists"
        )


def around_scoring(runner: Any, context: ScoringContext) -> None:
    """Computes prompt logprobs within `context`, which gets the step's hidden states."""

    def wrap(owner: Any, name: str, position: int) -> None:
        score = getattr(owner, name)

        def score_in_context(*args: Any, **kwargs: Any) -> Any:
            with context(args[position]):
                return score(*args, **kwargs)

        setattr(owner, name, score_in_context)

    if scorer := getattr(runner, "prompt_logprobs_worker", None):
        wrap(scorer, "compute_prompt_logprobs", 1)
        wrap(scorer, "compute_prompt_token_id_logprobs", 1)
    else:
        wrap(runner, "_get_prompt_logprobs_dict", 0)


def spare_embeddings_from_penalties(runner: Any) -> None:
    """A position that came as an embedding has the id 0, which a repetition penalty would count."""
    if hasattr(runner, "req_states"):
        add = runner.add_requests

        def add_and_unmark(step: Any) -> None:
            add(step)
            for request in step.scheduled_new_reqs:
                is_token = request.prompt_is_token_ids
                if is_token and 0 not in compress(request.prompt_token_ids, is_token):
                    index = runner.req_states.req_id_to_index[request.req_id]
                    runner.sampler.penalties_state.prompt_bin_mask[index, 0].bitwise_and_(~1)

        runner.add_requests = add_and_unmark
        return
    # The runner replaces its batch as it starts, so this goes on the class.
    batch_class = type(runner.input_batch)
    make = batch_class._make_prompt_token_ids_cpu_tensor

    def make_and_pad(batch: Any) -> torch.Tensor:
        ids: torch.Tensor = make(batch)
        if batch.req_prompt_embeds:
            is_token = batch.is_token_ids_tensor[: len(ids), : ids.shape[1]]
            ids.masked_fill_(~is_token, batch.vocab_size)
        return ids

    batch_class._make_prompt_token_ids_cpu_tensor = make_and_pad


def _after_v2_embedding(model_state: Any, edit: EditEmbeddings) -> None:
    embed = model_state.prepare_inputs_embeds

    def embed_and_edit(encoder_inputs: Any, batch: Any, states: Any) -> torch.Tensor:
        inputs_embeds: torch.Tensor = embed(encoder_inputs, batch, states)
        layout = BatchLayout(batch.req_ids, batch.num_computed_tokens_np, batch.query_start_loc_np)
        edit(layout, batch.input_ids, inputs_embeds)
        return inputs_embeds

    model_state.prepare_inputs_embeds = embed_and_edit


def _after_v1_embedding(runner: Any, edit: EditEmbeddings) -> None:
    preprocess = runner._preprocess

    def preprocess_and_edit(*args: Any, **kwargs: Any) -> Any:
        inputs = preprocess(*args, **kwargs)
        batch = runner.input_batch
        layout = BatchLayout(
            batch.req_ids, batch.num_computed_tokens_cpu, runner.query_start_loc.np
        )
        _input_ids, inputs_embeds, *_ = inputs
        edit(layout, runner.input_ids.gpu, inputs_embeds)
        return inputs

    runner._preprocess = preprocess_and_edit
