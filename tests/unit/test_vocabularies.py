"""What the API process does with a stored tokenizer, on vLLM's real front end without an engine."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from vllm.engine.arg_utils import EngineArgs
from vllm.renderers import ChatParams, TokenizeParams, renderer_from_config
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.engine.output_processor import OutputProcessor

from adapter_commons.errors import RequestError
from adapter_commons.store.files import Store
from adapter_commons.tokenizer.description import Description
from adapter_commons.tokenizer.stored import as_part
from adapter_server.bridge.frontend.generation.vocabulary import Vocabularies
from adapter_server.bridge.frontend.http.media import bound_media
from tests.support.contexts import as_request
from tests.support.models import byte_tokenizer
from tests.support.tokenizers import BACKTRACKING, TENFOLD
from tests.support.vision import as_url, picture, save_vision_model

LIMITS = SimpleNamespace(max_tokenizers=2, max_request_bytes=2**25)


class Engine:
    def __init__(self, model):
        config = self.vllm_config = EngineArgs(model, dtype="float32").create_engine_config()
        self.model_config, self.renderer = config.model_config, renderer_from_config(config)
        self.input_processor = InputProcessor(config, self.renderer)
        self.output_processor = OutputProcessor(self.renderer.tokenizer, log_stats=False)


@pytest.fixture(scope="module")
def vocabularies(tiny_llama, tiny_base):
    return Vocabularies(Engine(tiny_llama), LIMITS, tiny_base.checkpoint)


@pytest.fixture
def attach(vocabularies, tmp_path):
    """Stores the base model's tokenizer with some changes, unchecked, and uses it."""

    def attach(changes):
        usual = Description.of(byte_tokenizer())
        own = Description(json.dumps(json.loads(usual.backend) | changes).encode(), usual.settings)
        with Store(tmp_path).put(as_part(own, None)) as part:
            lease = SimpleNamespace(
                selection=SimpleNamespace(tokenizers=[part], vocabulary=0, classes=None),
                tokenizer_folder=lambda **_: asyncio.sleep(0, Store(tmp_path).path(part.digest)),
            )
            asyncio.run(vocabularies.attach(lease))
            return vocabularies.of(lease)

    return attach


@pytest.mark.parametrize("changes", [BACKTRACKING, TENFOLD], ids=["decoder", "normalizer"])
def test_a_costly_tokenizer_in_the_store_is_refused_at_each_use(attach, changes):
    for _ in range(2):
        with pytest.raises(RequestError, match=r"must be added again.*could hold up other"):
            attach(changes)


def test_an_adapters_renderer_has_its_tokenizer_and_the_bounds(attach):
    renderer = attach({"normalizer": {"type": "Lowercase"}}).renderer

    def ids_of(text):
        with as_request():
            prompt = renderer.tokenize_prompt_async({"prompt": text}, TokenizeParams(None))
            return asyncio.run(prompt)["prompt_token_ids"]

    assert ids_of("ABC") == byte_tokenizer().encode("abc")
    with pytest.raises(RequestError, match="more than 65536 tokens"):
        ids_of("a" * 3_000_000)


def test_a_chat_with_an_image_renders_as_without_the_bounds(tmp_path, tiny_base):
    engine = Engine(save_vision_model("gemma3", tmp_path))
    parts = [{"type": "image_url", "image_url": {"url": as_url(picture(0))}}]

    def ids():
        params = ChatParams(chat_template_kwargs={"tokenize": False})
        rendering = engine.renderer.render_chat_async(
            [[{"role": "user", "content": parts}]], params
        )
        (prompt,) = asyncio.run(rendering)[1]
        assert prompt["mm_placeholders"]["image"]
        return prompt["prompt_token_ids"]

    expected = ids()
    Vocabularies(engine, LIMITS, tiny_base.checkpoint)
    bound_media()
    with as_request():
        assert ids() == expected
