"""A tokenizer that panics in vLLM's shared output loop ends only its own request.

And tokens that give no text are not decoded again and again.
"""

import json

import numpy as np
import pytest
import transformers
from tokenizers import Tokenizer, decoders
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest
from vllm.v1.engine.async_llm import InputStreamError
from vllm.v1.engine.detokenizer import IncrementalDetokenizer
from vllm.v1.engine.output_processor import OutputProcessor, RequestOutputCollector
from vllm.v1.outputs import LogprobsLists

from adapter_server.bridge.frontend.text.detokenizing import contain_failures
from tests.support.models import byte_tokenizer
from tests.support.tokenizers import BACKTRACKING


@pytest.mark.parametrize("where", ["text", "logprobs"])
def test_a_panic_reaches_only_its_own_request(where):
    sound = byte_tokenizer(words=["a" * 60])
    backend = json.dumps(json.loads(sound.backend_tokenizer.to_str()) | BACKTRACKING)
    panicking = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(backend))
    short, long = sound.convert_tokens_to_ids(["a", "a" * 60])
    processor, queues, outputs = OutputProcessor(sound, log_stats=False), {}, []
    contain_failures(processor)
    for name, processor.tokenizer in (("before", sound), ("bad", panicking), ("after", sound)):
        params = SamplingParams(logprobs=1)
        request = EngineCoreRequest(name, [short], None, params, None, 0.0, None, None, None)
        request.external_req_id = name
        queues[name] = RequestOutputCollector(params.output_kind, name)
        processor.add_request(request, None, queue=queues[name])
        token = long if where == "text" else short
        scores = LogprobsLists(np.array([[token, long]]), np.zeros((1, 2)), np.array([1]))
        outputs.append(EngineCoreOutput(name, [token], new_logprobs=scores))
    processor.process_outputs(outputs)
    for name in ("before", "after"):
        assert queues[name].get_nowait().outputs[0].text == sound.decode([token])
    with pytest.raises(InputStreamError) as raised:
        queues["bad"].get_nowait()
    assert "the tokenizer fails on this request" in str(raised.value.cause)


class Counting:
    """A decoder's step that notes how many tokens it gets."""

    def __init__(self):
        self.counts = []

    def decode_chain(self, tokens):
        self.counts.append(len(tokens))
        return [decoders.ByteLevel().decode(tokens)]


@pytest.mark.parametrize("silent", ["\xff", "</s>"], ids=["invalid", "special"])
def test_tokens_without_text_cost_little_and_change_no_text(silent):
    tokenizer, counting = byte_tokenizer(), Counting()
    contain_failures(OutputProcessor(tokenizer, log_stats=False))
    tokens = [*tokenizer.convert_tokens_to_ids([silent] * 1014), *tokenizer.encode("東京 a" * 9)]
    expected = tokenizer.decode(tokens, skip_special_tokens=True)
    prompt = tokenizer.encode("a" * 5000)
    request = EngineCoreRequest("a", prompt, None, SamplingParams(), None, 0.0, None, None, None)
    tokenizer.backend_tokenizer.decoder = decoders.Decoder.custom(counting)
    detokenizer = IncrementalDetokenizer.from_new_request(tokenizer, request)
    detokenizer.update(tokens, False)
    assert detokenizer.output_text == expected
    assert sum(count > 512 for count in counting.counts) <= 5
