"""Grammars' trials, and what the engine's process lets them cost, with the real libraries."""

import asyncio
import json
import string
from itertools import islice, product
from types import SimpleNamespace

import pytest
from vllm.config import StructuredOutputsConfig
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser.parser_manager import ParserManager
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.tokenizers.hf import get_cached_tokenizer
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from adapter_commons.errors import RequestError
from adapter_server.bridge import messages
from adapter_server.bridge.frontend.grammars import trial
from adapter_server.bridge.frontend.grammars.early_parsing import (
    keep_parsers_off_the_loop,
    with_parsed_grammars,
)
from adapter_server.bridge.grammar_limits import GRAMMAR_BYTES, GrammarCost
from adapter_server.bridge.scheduler.grammars import separate_grammars
from tests.support.grammars import COUNTED, ENDLESS
from tests.support.models import byte_tokenizer
from tests.support.server import wait_until

# xgrammar compiles it at once, and must then try every word of the vocabulary in each step.
AMBIGUOUS = 'x ::= l x x | l x | l\nl ::= [a-z] | "(" x ")"'
PERSON = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}


@pytest.fixture(scope="module")
def tokenizer():
    """As large as a modern model's."""
    words = islice(map("".join, product(string.ascii_lowercase, repeat=4)), 150_000)
    return get_cached_tokenizer(byte_tokenizer(words=list(words)))


def config_of(tokenizer, backend="auto"):
    model = SimpleNamespace(
        is_diffusion=False,
        max_logprobs=20,
        skip_tokenizer_init=True,
        get_vocab_size=lambda: len(tokenizer),
        hf_config=SimpleNamespace(model_type="llama"),
    )
    return SimpleNamespace(
        model_config=model,
        structured_outputs_config=StructuredOutputsConfig(backend=backend),
        speculative_config=None,
        num_speculative_tokens=0,
        parallel_config=SimpleNamespace(distributed_executor_backend="uni"),
        scheduler_config=SimpleNamespace(max_num_seqs=256),
    )


def checked(tokenizer, backend="auto", folder=None, **grammar):
    config = config_of(tokenizer, backend)
    processor = SimpleNamespace(
        tokenizer=tokenizer, vllm_config=config, model_config=config.model_config
    )
    params = SamplingParams(structured_outputs=StructuredOutputsParams(**grammar))
    own = SimpleNamespace(folder=folder, input_processor=processor)
    return asyncio.run(trial.with_checked_grammar(params, own))


@pytest.mark.parametrize(
    ("backend", "grammar", "words"),
    [
        ("auto", {"json": ENDLESS}, "MiB of memory"),
        ("xgrammar", {"json": COUNTED}, "MiB of memory"),
        ("xgrammar", {"grammar": f'root ::= x "!"\n{AMBIGUOUS}'}, "for each token"),
        ("guidance", {"json": ENDLESS | {"title": "a"}}, "MiB of memory"),
        ("outlines", {"regex": "[a-z]{1,5000}"}, "MiB of memory"),
        ("lm-format-enforcer", {"choice": ["a"]}, "cannot be compiled within limits"),
    ],
)
def test_a_costly_grammar_is_refused_on_every_backend(tokenizer, backend, grammar, words):
    with pytest.raises(RequestError, match=words):
        checked(tokenizer, backend, **grammar)


@pytest.mark.parametrize(
    ("grammar", "backend"),
    [
        ({"json": PERSON}, "xgrammar"),
        ({"choice": ["a", "b"]}, "xgrammar"),
        ({"json": {"type": "integer", "multipleOf": 7}}, "guidance"),
        ({"json": PERSON | {"patternProperties": {"a": {"type": "null"}}}}, "outlines"),
    ],
)
def test_a_trial_changes_a_grammar_as_vllms_own_check_does(tokenizer, grammar, backend):
    theirs = SamplingParams(structured_outputs=StructuredOutputsParams(**grammar))
    config = config_of(tokenizer)
    theirs.verify(config.model_config, None, config.structured_outputs_config, tokenizer)
    assert checked(tokenizer, **grammar).structured_outputs == theirs.structured_outputs
    assert theirs.structured_outputs._backend == backend


def test_a_schema_that_is_too_costly_for_xgrammar_goes_to_guidance(tokenizer):
    fields = {f"f{at}": {"type": "string", "maxLength": 50 + at} for at in range(60)}
    params = checked(tokenizer, json={"type": "object", "properties": fields})
    assert params.structured_outputs._backend == "guidance"


def test_a_verdict_holds_for_one_tokenizer(tokenizer):
    grammar = f'root ::= x "!"\n{AMBIGUOUS}'
    params = checked(get_cached_tokenizer(byte_tokenizer()), "xgrammar", "own", grammar=grammar)
    assert params.extra_args[messages.TOKENIZER_KEY] == "own"
    with pytest.raises(RequestError, match="for each token"):
        checked(tokenizer, "xgrammar", grammar=grammar)


def test_a_repeated_grammar_has_no_second_trial(tokenizer, monkeypatch):
    first = checked(tokenizer, regex="ab+")
    monkeypatch.delattr(trial, "SANDBOX")
    assert checked(tokenizer, regex="ab+") == first


def test_a_tool_parser_gets_its_answers_from_the_sandbox(tokenizer):
    parser = ParserManager.get_parser(tool_parser_name="hermes", enable_auto_tools=True)
    tools = [{"type": "function", "function": {"name": "f", "parameters": PERSON, "strict": True}}]

    async def adjusted(grammar):
        request = ChatCompletionRequest(
            messages=[], tools=tools, tool_choice="auto", structured_outputs=grammar
        )
        return parser(tokenizer, request.tools).adjust_request(request).structured_outputs

    def in_sandbox(**grammar):
        return asyncio.run(with_parsed_grammars(lambda: adjusted(grammar)))

    keep_parsers_off_the_loop()
    with pytest.raises(RequestError, match="MiB of memory"):
        in_sandbox(json=COUNTED)
    formats = json.loads(in_sandbox(grammar='start: "yes"').structural_tag)["format"]["elements"]
    assert '::= (("yes"))' in formats[1]["grammar"]
    # xgrammar cannot read this one, so vLLM leaves it to another backend.
    assert in_sandbox(json=ENDLESS).json == ENDLESS


class Engine:
    """The part of a step that grammars have."""

    def __init__(self, tokenizer):
        self.manager = StructuredOutputManager(config_of(tokenizer))
        self.manager.tokenizer, self.manager.executor = tokenizer, None
        separate_grammars(self.manager)
        self.requests = {}

    def add(self, tenant, grammar='root ::= "a"+', size=1, seconds=0.0):
        params = SamplingParams(structured_outputs=StructuredOutputsParams(grammar=grammar))
        params.structured_outputs._backend = "xgrammar"
        cost = GrammarCost(tenant, grammar, size, seconds, compiles_slowly=False)
        params.extra_args = {messages.GRAMMAR_KEY: list(cost)}
        request = Request(str(len(self.requests)), [5], params, None)
        self.requests[request.request_id] = request
        self.manager.grammar_init(request)
        return request

    def masks(self, *requests):
        for request in requests:
            wait_until(lambda request=request: is_ready(request))
        return self.manager.grammar_bitmask(self.requests, [r.request_id for r in requests], {})


def is_ready(request):
    return request.structured_output_request.grammar is not None


@pytest.mark.parametrize("cost", [{"size": GRAMMAR_BYTES // 2 + 1}, {"seconds": 0.03}])
def test_a_tenants_costly_grammars_wait_for_each_other_and_nobody_else_does(tokenizer, cost):
    engine = Engine(tokenizer)
    first, second = (engine.add("a/", f'root ::= "{text}"', **cost) for text in "xy")
    engine.masks(first, engine.add("b/", 'root ::= "z"', **cost), engine.add("a/"))
    assert not is_ready(second)
    first.status = RequestStatus.FINISHED_STOPPED
    assert engine.masks(second).any()


def test_requests_with_one_grammar_count_its_memory_once(tokenizer):
    engine = Engine(tokenizer)
    assert len(engine.masks(*(engine.add("a/", size=GRAMMAR_BYTES) for _ in range(3)))) == 3


@pytest.mark.parametrize("others", [1, 130])
def test_a_step_goes_on_without_a_mask_that_does_not_end(tokenizer, others):
    """vLLM shares the masks of over 128 requests out among threads."""
    engine = Engine(tokenizer)
    calm = [engine.add("b/") for _ in range(others)]
    wanted = engine.masks(*calm).copy()
    slow, twin = (engine.add("a/", f'root ::= "0" x "!"\n{AMBIGUOUS}') for _ in range(2))
    engine.masks(slow, twin)
    begun = tokenizer.convert_tokens_to_ids(["0", *["aaaa"] * 6])
    assert engine.manager.accept_tokens(slow, begun)

    assert (engine.masks(slow, *calm)[1:] == wanted).all()
    # This holds only while that mask is still being computed.
    assert not engine.manager.accept_tokens(twin, begun[:1])
    assert not engine.manager.accept_tokens(slow, [tokenizer.convert_tokens_to_ids("a")])
    assert slow.stop_reason == messages.SLOW_GRAMMAR
    assert engine.manager.accept_tokens(calm[0], [tokenizer.convert_tokens_to_ids("a")])
