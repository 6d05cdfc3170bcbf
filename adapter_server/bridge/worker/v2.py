"""Where our code runs inside the V2 model runner, which every GPU uses."""

from itertools import compress
from typing import Any

import torch

from adapter_server.bridge.contract import worker as patches
from adapter_server.bridge.worker.head import Head
from adapter_server.bridge.worker.overflow import OverflowWatch
from adapter_server.bridge.worker.steps import Edit, StepReader
from adapter_server.bridge.worker.towers import Images, Towers


def attach(runner: Any, _: StepReader, edit: Edit, head: Head | None) -> None:
    @patches.V2_EMBED.around(runner.model_state)
    def embed_and_edit(embed: Any, encoder_inputs: Any, batch: Any, states: Any) -> Any:
        embeds = embed(encoder_inputs, batch, states)
        layout = (batch.req_ids, batch.num_computed_tokens_np, batch.query_start_loc_np)
        edit(*layout, batch.input_ids, embeds)
        return embeds

    @patches.V2_ADD.around(runner)
    def add_and_unmark(add: Any, output: Any) -> None:
        add(output)
        for request in output.scheduled_new_reqs:
            is_token = request.prompt_is_token_ids
            if is_token and 0 not in compress(request.prompt_token_ids, is_token):
                index = runner.req_states.req_id_to_index[request.req_id]
                runner.sampler.penalties_state.prompt_bin_mask[index, 0].bitwise_and_(~1)

    def score_rows(score: Any, *args: Any, **kwargs: Any) -> Any:
        assert head
        with head.scoring(args[1]):
            return score(*args, **kwargs)

    for patch in (patches.V2_SCORE, patches.V2_SCORE_IDS) if head else ():
        patch.around(runner.prompt_logprobs_worker)(score_rows)


def encode_in_turn(runner: Any, towers: Towers) -> None:
    @patches.V2_ENCODE.around(runner.model_state)
    def encode_each(encode: Any, images: Images) -> None:
        for own in towers.in_turn(images):
            encode(own)


def report_overflows(runner: Any, watch: OverflowWatch) -> None:
    # The batch whose logits come next. Prompt logprobs and drafts have none.
    sampled: list[Any] = []
    broken = torch.empty(0)

    def check(rows: torch.Tensor) -> None:
        nonlocal broken
        batch = sampled.pop()
        broken = watch.broken(rows, batch.cu_num_logits[1:], batch.query_start_loc)

    @patches.LOGITS.around(runner.get_model())
    def compute_and_check(compute: Any, *args: Any, **kwargs: Any) -> Any:
        logits = compute(*args, **kwargs)
        if sampled:
            check(logits)
        return logits

    @patches.V2_SAMPLE.around(runner)
    def sample_and_report(sample: Any, hidden: torch.Tensor, batch: Any, grammars: Any) -> Any:
        sampled[:] = [batch]
        output, num_sampled, *rest = sample(hidden, batch, grammars)
        if sampled:  # With batch-sharded sampling, no rank has all the logits.
            check(hidden[batch.logits_indices])
        # A prefill that is not finished samples nothing.
        output.num_nans = (broken & (num_sampled > 0)).int()
        return output, num_sampled, *rest
