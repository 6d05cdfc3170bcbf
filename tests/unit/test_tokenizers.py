"""When an adapter has a tokenizer of its own, and when that is refused."""

import json
import shutil
from pathlib import Path

import pytest
import transformers

from adapter_commons.errors import AdapterError, UnavailableError
from adapter_commons.identity.adapter import Kind
from adapter_commons.sources.peft_layout import COMPANION_FILES
from adapter_commons.store.files import Store, digest_of
from adapter_commons.tokenizer.stored import StoredTokenizer
from adapter_server.kinds import read_adapter
from tests.support import tokenizers as own
from tests.support.models import describe, save_tiny_model
from tests.support.saved import GROWN, lora
from tests.support.server import ROOT
from tests.support.zoo import Zoo

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def zoo(tiny_llama, tmp_path):
    zoo = Zoo(tiny_llama, tmp_path)
    zoo.add_lora("plain", target_modules=["q_proj"])
    return zoo


@pytest.fixture
def tokenizer_in(tiny_base):
    """The digest of its own, or None."""

    def tokenizer_in(folder):
        last = read_adapter(folder, tiny_base).stored[-1]
        return digest_of(last) if last.kind is Kind.TOKENIZER else None

    return tokenizer_in


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_a_copy_costs_nothing_even_with_padding_settings(zoo, tokenizer_in):
    folder = own.beside(zoo, "plain", "padded", own.with_padding)
    transformers.GenerationConfig.from_pretrained(zoo.model).save_pretrained(folder)
    assert tokenizer_in(folder) is None
    (folder / "chat_template.jinja").write_text("{{ pad_token }}")
    assert tokenizer_in(folder)


def test_a_padding_token_without_a_row_is_left_out(zoo, tokenizer_in, tiny_base):
    folder = own.beside(zoo, "plain", "pad", lambda t: t.add_special_tokens({"pad_token": "[PAD]"}))
    assert tokenizer_in(folder) is None
    assert "'[PAD]' has no saved row" in read_adapter(folder, tiny_base).warnings[0]


def test_files_as_people_save_them_give_the_same_tokenizer(zoo, tokenizer_in):
    folder = own.beside(zoo, "plain", "ending", own.with_end_token)
    clean = tokenizer_in(folder)
    for file in folder.glob("tokenizer*.json"):
        file.write_bytes(file.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert tokenizer_in(folder) == clean is not None
    # Older clients upload this file alone.
    (folder / "tokenizer.json").unlink()
    assert tokenizer_in(folder) == clean


def test_new_tokens_need_their_vocabulary_and_their_rows(zoo, tokenizer_in, tiny_base):
    zoo.add("grown", lora(), size=GROWN)
    assert "they have no text" in read_adapter(zoo.loras["grown"], tiny_base).warnings[0]
    folder = own.beside(zoo, "grown", "marked", own.with_new_tokens)
    assert tokenizer_in(folder)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(AdapterError, match=r"no tokenizer\.json; add that file"):
        tokenizer_in(folder)
    with pytest.raises(AdapterError, match="beyond the 320 rows"):
        tokenizer_in(own.beside(zoo, "plain", "rowless", own.with_new_tokens))


def test_nothing_runs_and_nothing_outside_is_read(zoo, tokenizer_in, tmp_path):
    folder = own.beside(zoo, "plain", "ending", own.with_end_token)
    clean, config = tokenizer_in(folder), folder / "tokenizer_config.json"
    other = own.rename_reserved(own.beside(zoo, "plain", "other", own.with_reserved_tokens))
    edit_json(config, tokenizer_file=str(other / "tokenizer.json"))
    assert tokenizer_in(folder) == clean
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_json(config, tokenizer_class="Custom", auto_map={"AutoTokenizer": ["custom.Custom", None]})
    with pytest.raises(AdapterError, match="needs code from its folder"):
        tokenizer_in(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("tokenizer.json", "{", "its tokenizer cannot be loaded"),
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("tokenizer_config.json", "[]", "holds no JSON object"),
        ("generation_config.json", '{"temperature": -1}', "'temperature'"),
        ("generation_config.json", '{"eos_token_id": [2, 320]}', "at token 320"),
    ],
)
def test_what_cannot_be_honoured_is_refused(zoo, tokenizer_in, file, content, words):
    folder = own.beside(zoo, "plain", "ending", own.with_end_token)
    (folder / file).write_text(content)
    with pytest.raises(AdapterError, match=words):
        tokenizer_in(folder)


def test_a_decoder_that_panics_is_refused(zoo, tokenizer_in):
    folder = own.beside(zoo, "plain", "ending", own.with_end_token)
    edit_json(
        folder / "tokenizer.json", decoder={"type": "Strip", "content": "a", "start": 1, "stop": 2}
    )
    with pytest.raises(AdapterError, match="its tokenizer fails"):
        tokenizer_in(folder)


def test_the_console_uploads_every_file_that_the_server_reads():
    script = (ROOT / "adapter_server/console/folders.js").read_text()
    assert [name for name in COMPANION_FILES if f'"{name}"' not in script] == []


def base_of(tmp_path, architecture, **config):
    """A model whose tokenizer's config has these changes, and a LoRA with copies of its files."""
    model = Path(save_tiny_model(architecture, tmp_path / architecture))
    edit_json(model / "tokenizer_config.json", **config)
    folder = Zoo(str(model), tmp_path).save_lora("copied", target_modules=["q_proj"])
    for file in model.glob("tokenizer*"):
        shutil.copy(file, folder)
    return describe(str(model)), folder


@pytest.mark.parametrize("name", ["LlamaTokenizerFast", None])
def test_the_models_type_overrules_the_class_as_in_training(tmp_path, name):
    base, folder = base_of(tmp_path, "qwen2", tokenizer_class=name, unk_token="<pad>")
    assert read_adapter(folder, base).beside == ()
    file = folder / "tokenizer.json"
    file.write_text(file.read_text().replace('"<310>"', '"<renamed>"'))
    with Store(tmp_path).put(read_adapter(folder, base).beside[0]) as part:
        served = StoredTokenizer.open(Store(tmp_path).path(part.digest)).build()
    assert served.encode("a b\nc") == base.checkpoint.tokenizer.encode("a b\nc")
    assert served.decode([310]) == "<renamed>"


def test_a_stored_tokenizer_that_was_damaged_after_its_check_is_not_built(zoo, tiny_base, tmp_path):
    folder, store = own.beside(zoo, "plain", "ending", own.with_end_token), Store(tmp_path)
    with store.put(read_adapter(folder, tiny_base).beside[0]) as part:
        stored = StoredTokenizer.open(store.path(part.digest))
        assert stored.build().decode([310]) == "<310>"
        file = stored.folder / "adapter_model.safetensors"
        file.write_bytes(file.read_bytes().replace(b"<310>", b"<rot>"))
        with pytest.raises(UnavailableError, match="damaged"):
            stored.build()


def test_a_tokenizer_with_code_passes_only_as_a_copy(zoo, tokenizer_in):
    code = {"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": ["custom.Custom", None]}}
    copy = own.beside(zoo, "plain", "copy", lambda _: None)
    other = own.beside(zoo, "plain", "other", lambda tokenizer: tokenizer.add_tokens(["<301>"]))
    for folder in (copy, other):
        edit_json(folder / "tokenizer_config.json", **code)
    assert tokenizer_in(copy) is None
    with pytest.raises(AdapterError, match="needs code"):
        tokenizer_in(other)


def test_generation_settings_count_by_what_they_do(zoo, tokenizer_in):
    file = zoo.loras["plain"] / "generation_config.json"
    for settings, is_own in (({"eos_token_id": [2]}, False), ({"top_k": -1}, True)):
        file.write_text(json.dumps(settings))
        assert bool(tokenizer_in(file.parent)) == is_own


def test_a_refusal_has_the_faults_of_weights_settings_and_tokenizer(zoo, tokenizer_in):
    folder = own.beside(zoo, "plain", "ending", own.with_end_token)
    edit_json(folder / "adapter_config.json", use_qalora=True)
    for name in ("generation_config.json", "tokenizer.json"):
        (folder / name).write_text("{")
    with pytest.raises(AdapterError, match=r"use_qalora.*generation_config.*cannot be loaded"):
        tokenizer_in(folder)
