"""What sentence-transformers saves is read as it reads it, or is refused by name."""

import json
import shutil
from dataclasses import replace

import peft
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Dropout, Normalize

from adapter_commons.errors import AdapterError
from adapter_commons.identity.adapter import Kind
from adapter_commons.identity.classes import ProblemType
from adapter_commons.identity.encoding import NORMALIZE, Framing, Pooling, PoolingMode, Stage
from adapter_commons.identity.options import Options
from adapter_commons.store.files import digest_of
from adapter_server.kinds import read_adapter
from lora_bridge.embedder.reader import base_embedder
from lora_bridge.embedder.stages import ACTIVATIONS, finished
from tests.support.embedders import PAIR_TEMPLATE, PROMPTS, Embedders, sentence_model
from tests.support.models import CONTEXT, WIDTH, describe

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LAST, MEAN = PoolingMode.LAST, PoolingMode.MEAN
NO_PROMPTS = (("document", ""), ("query", ""))
FIRST, SETTINGS = "sentence_bert_config.json", "config_sentence_transformers.json"
POOLING, DENSE = "1_Pooling/config.json", "2_Dense/config.json"
TEXTS = ["a cat", "the rain in Spain stays mainly in the plain, or so they say"]


@pytest.fixture(scope="session")
def saved(tiny_llama, tmp_path_factory):
    saved = Embedders(tiny_llama, tmp_path_factory.mktemp("embedders"))
    saved.add("last")
    framing = {"chat": False, "length": 12, "prompts": PROMPTS, "default_prompt_name": "query"}
    saved.add("dense", "mean", dense=48, truncate_dim=32, include_prompt=False, **framing)
    saved.add_reranker("tokens", max_length=60)
    saved.add_reranker("head", by_tokens=False, activation_fn=torch.nn.Identity())
    saved.add_bare("bare")
    return saved


@pytest.fixture
def edited(saved, tmp_path):
    """A copy. For each file, None deletes it, a text replaces it, and a dict updates it."""

    def edited(name, edits):
        folder = shutil.copytree(saved.folder / name, tmp_path / "edited")
        for file, change in edits.items():
            edit(folder / file, change)
        return folder

    return edited


def edit(file, change):
    if isinstance(change, dict):
        change = json.dumps((json.loads(file.read_text()) if file.exists() else {}) | change)
    if change is None:
        file.unlink()
    else:
        file.write_text(change)


def digests(adapter):
    return [digest_of(part) for part in adapter.stored]


def last_part(folder, base, **options):
    parts = read_adapter(folder, base, options=Options(**options)).stored
    return next(part for part in parts if part.framing)


def modules(*types):
    paths = ["", *(f"{at}_{name.rpartition('.')[2]}" for at, name in enumerate(types[1:], 1))]
    full = [name if "." in name else f"sentence_transformers.models.{name}" for name in types]
    listed = enumerate(zip(paths, full, strict=True))
    return json.dumps([{"idx": i, "name": str(i), "path": p, "type": t} for i, (p, t) in listed])


def test_an_embedder_is_its_lora_and_a_pooling(saved, tiny_base):
    adapter = read_adapter(saved.folders["last"], tiny_base)
    assert [part.kind for part in adapter.stored] == [Kind.LORA, Kind.EMBEDDER]
    assert adapter.warnings == ()
    assert adapter.beside[0].pooling == Pooling(LAST, WIDTH, True, (NORMALIZE,))
    length = saved.reference("last").max_seq_length
    assert adapter.beside[0].framing == Framing(NO_PROMPTS, None, length, messages="flat")

    part = last_part(saved.folders["dense"], tiny_base)
    assert part.pooling == Pooling(MEAN, 32, False, (Stage("Dense", "Tanh"), NORMALIZE))
    assert part.framing == Framing(tuple(sorted(PROMPTS.items())), "query", 12)


def test_a_reranker_is_a_classifier_with_a_framing(saved, tiny_base):
    adapter = read_adapter(saved.folders["tokens"], tiny_base)
    (head,) = adapter.beside
    assert (adapter.chat_templates, adapter.warnings) == ({"default": PAIR_TEMPLATE}, ())
    assert head.tensors["score.tokens"].tolist() == [70, 80]
    assert (head.classes.problem_type, head.framing.max_tokens) == (None, 60)
    assert head.framing.messages == "flat"

    head = last_part(saved.folders["head"], tiny_base)
    assert head.tensors["score.weight"].shape == (1, WIDTH)
    assert (head.classes.problem_type, head.framing.messages) == (ProblemType.REGRESSION, None)


@pytest.mark.parametrize(("on", "mode"), [("lasttoken", LAST), ("mean_tokens", MEAN)])
def test_the_files_of_older_releases(edited, tiny_base, on, mode):
    old = ("cls_token", "mean_tokens", "max_tokens", "weightedmean_tokens", "lasttoken")
    booleans = {f"pooling_mode_{name}": name == on for name in old}
    edits = {
        "modules.json": modules("Transformer", "Pooling", "Normalize"),
        POOLING: json.dumps({"word_embedding_dimension": WIDTH, **booleans}),
        FIRST: '{"max_seq_length": 20, "do_lower_case": false}',
        SETTINGS: '{"prompts": {}, "default_prompt_name": null, "similarity_fn_name": "cosine"}',
        "2_Normalize/config.json": None,
    }
    part = last_part(folder := edited("last", edits), tiny_base)
    assert part.pooling == Pooling(mode, WIDTH, True, (NORMALIZE,))
    assert part.framing == Framing(NO_PROMPTS, None, 20)
    theirs = SentenceTransformer(str(folder), device="cpu")
    assert (theirs[1].pooling_mode, theirs.max_seq_length) == (mode, 20)
    assert "message" not in theirs[0].modality_config


def test_the_settings_for_cutting_and_for_the_template(edited, tiny_base):
    template = {"add_generation_prompt": True, "restore_suffix": False}
    processing = {"text": {"max_length": 9, "padding": True}, "chat_template": template}
    edits = {FIRST: {"processing_kwargs": processing}}
    edits["tokenizer_config.json"] = {"truncation_side": "left"}
    variables = '{"add_generation_prompt": true}'
    expected = Framing(NO_PROMPTS, None, 9, "left", "flat", variables, keeps_ending=False)
    assert last_part(edited("last", edits), tiny_base).framing == expected


def test_json_as_windows_saves_it(saved, edited, tiny_base):
    folder = edited("dense", {})
    for file in folder.rglob("*.json"):
        file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    before, after = (read_adapter(each, tiny_base) for each in (saved.folders["dense"], folder))
    assert digests(after) == digests(before)


def stages_to_try():
    for name in ACTIVATIONS:
        yield pytest.param(lambda n=name: [Dense(WIDTH, 8, True, getattr(torch.nn, n)())], id=name)
    yield pytest.param(lambda: [Dense(WIDTH, 24, bias=False), Normalize()], id="no bias")
    yield pytest.param(lambda: [Dense(WIDTH, WIDTH, use_residual=True)], id="residual")
    yield pytest.param(
        lambda: [Normalize(), Dropout(), Dense(WIDTH, 40, use_residual=True), Dense(40, 24)],
        id="a chain",
    )
    yield pytest.param(list, id="none")


@pytest.mark.parametrize("stages", stages_to_try())
def test_the_stages_give_the_vectors_of_sentence_transformers(saved, edited, tiny_base, stages):
    first, pooling, _ = saved.reference("last")
    pooled = SentenceTransformer(modules=[first, pooling], device="cpu")
    model = SentenceTransformer(modules=[first, pooling, *stages()], device="cpu", truncate_dim=16)
    model.save_pretrained(str(folder := edited("last", {})), create_model_card=False)
    part = last_part(folder, tiny_base)
    actual = finished(pooled.encode(TEXTS, convert_to_tensor=True), part.pooling, part.tensors)
    torch.testing.assert_close(actual, model.encode(TEXTS, convert_to_tensor=True))
    assert actual.shape[1] == part.pooling.dimensions


def test_only_a_normalised_vector_is_normalised_again_when_a_request_cuts_it():
    pooled, plain = torch.tensor([[3e30, 4e30, 12e30]]), Pooling(LAST, 3)
    assert torch.equal(finished(pooled, plain, {}, 2), pooled[:, :2])
    cut = finished(pooled, replace(plain, stages=(NORMALIZE,)), {}, 2)
    torch.testing.assert_close(cut, torch.tensor([[0.6, 0.8]]))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"pooling": "LAST"}, Pooling(LAST, WIDTH, True, (NORMALIZE,))),
        ({"pooling": "mean", "normalize": False}, Pooling(MEAN, WIDTH)),
    ],
)
def test_a_bare_folder_takes_options(saved, tiny_base, options, expected):
    adapter = read_adapter(saved.folder / "bare", tiny_base, options=Options(**options))
    (part,) = adapter.beside
    assert (part.pooling, part.framing, adapter.warnings) == (expected, Framing(), ())


@pytest.mark.parametrize("lacking", [(), (FIRST,), (FIRST, SETTINGS)])
def test_a_base_model_gives_its_pooling_to_bare_folders(saved, tiny_llama, tmp_path, lacking):
    """Qwen3-Embedding has no sentence_bert_config.json."""
    model = sentence_model(tiny_llama, "mean", chat=False, dense=24, prompts=PROMPTS)
    model.save_pretrained(str(tmp_path), create_model_card=False)
    for name in lacking:
        edit(tmp_path / name, None)
    own = base_embedder(base := describe(str(tmp_path)))
    theirs = SentenceTransformer(str(tmp_path), device="cpu")
    assert own.pooling == Pooling(MEAN, 24, True, (Stage("Dense", "Tanh"), NORMALIZE))
    assert own.framing == Framing(tuple(sorted(theirs.prompts.items())), None, CONTEXT)
    assert (theirs.max_seq_length, list(theirs[0].modality_config)) == (CONTEXT, ["text"])
    assert digest_of(last_part(saved.folder / "bare", base)) == digest_of(own)
    unscaled = last_part(saved.folder / "bare", base, normalize=False)
    assert unscaled.pooling.stages == own.pooling.stages[:1]


_LLM2VEC = {"auto_mapping": {"base_model_class": "LlamaBiModel"}}
_OTHER_OUTPUT = {"text": {"method": "forward", "method_output_name": "pooler_output"}}
_ONLY_QUERIES = "{% for m in messages if m.role == 'query' %}{{ m.content }}{% endfor %}"
REFUSED = [
    ("last", {POOLING: {"pooling_mode": "cls"}}, "pools by 'cls'"),
    ("last", {POOLING: {"pooling_mode": "max"}}, "pools by 'max'"),
    ("last", {POOLING: {"pooling_mode": ["mean", "lasttoken"]}}, "only lasttoken or mean"),
    ("last", {POOLING: '{"pooling_mode_cls_token": true}'}, "cls_token"),
    ("last", {"config.json": {"is_causal": False}}, "bidirectional attention"),
    ("last", {FIRST: {"config_kwargs": {"is_causal": False}}}, "bidirectional attention"),
    ("tokens", {"config.json": {"is_causal": False}}, "bidirectional attention"),
    ("bare", {"adapter_config.json": _LLM2VEC}, "bidirectional attention"),
    ("last", {"modules.json": modules("Router", "Pooling")}, "first module is 'Router'"),
    ("last", {"modules.json": modules("custom_st.Transformer")}, "is its own code"),
    ("last", {"modules.json": modules("Transformer", "Pooling", "LayerNorm")}, "'LayerNorm'"),
    ("last", {"modules.json": modules("Transformer")}, "must pool the hidden states"),
    ("last", {"modules.json": "[]"}, "first module is missing"),
    ("last", {"modules.json": "{"}, "modules.json is not valid"),
    ("last", {SETTINGS: {"model_type": "SparseEncoder"}}, "'SparseEncoder', which is not served"),
    ("last", {SETTINGS: {"default_prompt_name": "title"}}, "'title' is none of its prompts"),
    ("last", {FIRST: {"do_lower_case": True}}, "sets 'do_lower_case'"),
    ("last", {FIRST: {"query_length": 8}}, "sets 'query_length'"),
    ("last", {FIRST: {"modality_config": _OTHER_OUTPUT}}, "reads 'pooler_output'"),
    ("dense", {DENSE: {"activation_function": "torch.nn.ELU"}}, "'torch.nn.ELU' is not served"),
    ("dense", {DENSE: {"bias": False}}, "2_Dense does not fit its weights"),
    ("dense", {DENSE: {"module_input_name": "token_embeddings"}}, "acts on more than"),
    ("tokens", {SETTINGS: {"activation_fn": "torch.nn.Tanh"}}, "'torch.nn.Tanh' is not served"),
    ("tokens", {"1_LogitScore/config.json": {"true_token_id": 9999}}, "token 9999"),
    ("tokens", {"chat_template.jinja": _ONLY_QUERIES}, "leaves out a text.*`document`"),
    ("last", {"chat_template.jinja": _ONLY_QUERIES}, "leaves out a text.*`user`"),
    ("bare", {}, "nothing says how it pools"),
    *(
        (name, {file: None}, file)
        for name, files in {
            "dense": ("modules.json", FIRST, SETTINGS, "tokenizer_config.json", POOLING, DENSE),
            "last": ("chat_template.jinja",),
            "tokens": ("modules.json", SETTINGS, "1_LogitScore/config.json"),
        }.items()
        for file in files
    ),
    ("dense", {"2_Dense/model.safetensors": None}, "lacks 2_Dense/model.safetensors"),
]


@pytest.mark.parametrize(("name", "edits", "words"), REFUSED, ids=[case[2] for case in REFUSED])
def test_what_cannot_be_reproduced_is_refused(edited, tiny_base, name, edits, words):
    with pytest.raises(AdapterError, match=words):
        read_adapter(edited(name, edits), tiny_base)


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("last", {"pooling": "mean"}, "leads to pooling=lasttoken"),
        ("last", {"normalize": False}, "leads to normalize=true"),
        ("last", {"label_names": ["a"]}, "classifiers take label_names"),
        ("tokens", {"pooling": "mean"}, "embedders take a pooling"),
        ("head", {"normalize": True}, "take normalize"),
        ("tokens", {"label_names": ["a", "b"]}, "has 1 labels"),
        ("bare", {"normalize": True}, "nothing says how it pools"),
    ],
)
def test_options_that_contradict_the_folder(saved, tiny_base, name, options, words):
    with pytest.raises(AdapterError, match=words):
        read_adapter(saved.folder / name, tiny_base, options=Options(**options))


def test_a_soft_prompt_embeds_by_its_last_token_only(saved, tiny_base):
    config = peft.PromptTuningConfig(task_type="FEATURE_EXTRACTION", num_virtual_tokens=3)
    folder = saved.add_bare("prompt", config)
    adapter = read_adapter(folder, tiny_base, options=Options(pooling="lasttoken"))
    assert [part.kind for part in adapter.stored] == [Kind.SOFT_PROMPT, Kind.EMBEDDER]
    with pytest.raises(AdapterError, match="whether a mean includes its virtual tokens"):
        read_adapter(folder, tiny_base, options=Options(pooling="mean"))
