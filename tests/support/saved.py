"""Adapters that change more than LoRA factors, as PEFT saves them, and what a server owes them."""

import shutil
import warnings

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.models import VOCAB
from tests.support.parity import TOLERANCES, assert_parity, concurrently, gap_to_peft, random_tokens
from tests.support.tokenizers import NEW_TOKENS, beside, with_new_tokens
from tests.support.zoo import Zoo

GROWN, SHRUNK = VOCAB + 4, VOCAB - 20
NEW_IDS = list(range(VOCAB, GROWN))
_ENDS, _NORMS = ["embed_tokens", "lm_head"], ["input_layernorm", "norm", "final_layernorm"]


def lora(*targets, **options):
    return peft.LoraConfig(r=4, target_modules=list(targets) or ["q_proj", "v_proj"], **options)


def saved_zoo(model, folder, *, every=True):
    """Without `every`, one adapter for each way through the worker."""
    zoo = Zoo(model, folder)
    names = {name.rpartition(".")[2] for name, _ in zoo._base.named_modules()}
    mlp = "down_proj" if "down_proj" in names else "fc2"
    attention = ["qkv_proj"] if "qkv_proj" in names else ["k_proj", "v_proj"]
    norms = [name for name in _NORMS if name in names]

    def few_head_rows(adapted):
        head = adapted.get_output_embeddings()
        head.modules_to_save["default"].weight.data[40:] = head.original_module.weight.data[40:]

    def add(name, config, **options):
        with warnings.catch_warnings(action="ignore"):
            zoo.add(name, config, **options)

    all_linear = {"r": 4, "target_modules": "all-linear"}
    add("dora", peft.LoraConfig(**all_linear, use_dora=True, modules_to_save=norms))
    add(
        "ia3",
        peft.IA3Config(target_modules=[*attention, mlp], feedforward_modules=[mlp]),
        noise=0.5,
    )
    add("lora-bias", peft.LoraConfig(**all_linear, lora_bias=True))
    add("grown", lora(mlp, modules_to_save=_ENDS), size=GROWN)
    add("new-tokens", lora(mlp, trainable_token_indices=[7, *NEW_IDS]), size=GROWN)
    add("shrunk", lora(mlp), size=SHRUNK)
    add("head-rows", lora(mlp, modules_to_save=["lm_head"]), before_saving=few_head_rows)
    zoo.add_prompt("soft", 5)
    if not every:
        return zoo
    zoo.add_prefix("kv", 9)
    add("head", lora(mlp, modules_to_save=["lm_head"]))
    add("tied", lora(mlp, modules_to_save=_ENDS[:1], ensure_weight_tying=True), size=GROWN)
    add("one-more-row", lora(mlp), size=VOCAB + 1)
    add("grown-lora", lora(*_ENDS, mlp), size=GROWN)
    add("shrunk-lora", lora(*_ENDS), size=SHRUNK)
    add("dora-ends", lora(*_ENDS, mlp, use_dora=True))
    add("dora-pissa", lora(mlp, use_dora=True, init_lora_weights="pissa"))
    add("norms", lora(mlp, modules_to_save=norms))
    if any(name.endswith(".bias") for name, _ in zoo._base.named_parameters()):
        add("biases", lora(*attention[-1:], bias="all"))
        add("dora-biases", lora(*attention, mlp, bias="lora_only", use_dora=True))
    return zoo


def give_biases(folder):
    """A new model's biases are all zero, and its norms all equal."""
    file, noise = f"{folder}/model.safetensors", torch.Generator().manual_seed(0)
    tensors = {
        name: t + 0.2 * torch.randn(t.shape, generator=noise) if t.ndim == 1 else t.clone()
        for name, t in load_file(file).items()
    }
    tensors[next(name for name in tensors if "input_layernorm.weight" in name)][3] = 0
    save_file(tensors, file, metadata={"format": "pt"})
    return folder


def assert_saved_parts(server, zoo, dtype="float32", *, brief=False):
    """All in one batch with the base model, alone and in pairs. A rig gets it `brief`."""
    prompts = list(zoo.prompts)
    pairs = [f"{name}+{prompts[at % len(prompts)]}" for at, name in enumerate(("grown", "dora"))]
    models = [*zoo.loras, "base", *pairs, "base"]
    if not brief:
        assert_parity(server, zoo, models, dtype=dtype)
    assert_parity(server, zoo, models, dtype=dtype, seed=1, echo=True, max_tokens=2)
    prompt = [*NEW_IDS, *random_tokens("added", 5), 7, NEW_IDS[0]]
    grown = [
        (name,) for name in [*zoo.loras, pairs[0]] if zoo.sizes.get(name.split("+")[0]) == GROWN
    ]
    replies = concurrently(
        lambda name: server.complete(name, prompt, echo=True, max_tokens=2), grown
    )
    for (name,), reply in zip(grown, replies, strict=True):
        assert gap_to_peft(zoo, name, prompt, reply["choices"][0]) <= TOLERANCES[dtype], name


def assert_own_tokenizer(server, zoo, scratch):
    """In a chat with a grammar, which takes it through the API process and the engine's."""
    folder = shutil.copytree(zoo.loras["new-tokens"], scratch / "marked")
    tokenizer = transformers.AutoTokenizer.from_pretrained(zoo.model)
    with_new_tokens(tokenizer)
    tokenizer.save_pretrained(folder)
    files = [("files", (file.name, file.read_bytes())) for file in folder.iterdir()]
    server.http.put("/v1/adapters/marked", files=files).raise_for_status()
    chat, (over, snow) = [{"role": "user", "content": "a"}], NEW_IDS[2:]
    body = {"structured_outputs": {"choice": NEW_TOKENS[3:]}, "logit_bias": {over: 50, snow: 50}}
    body |= {"messages": chat, "temperature": 0, "return_token_ids": True}
    reply = server.post("/v1/chat/completions", model="marked", **body)
    choice = reply["choices"][0]
    assert reply["prompt_token_ids"] == tokenizer.apply_chat_template(chat)["input_ids"]
    assert (choice["token_ids"], choice["message"]["content"]) == ([snow, over], NEW_TOKENS[3])


def add_saved_parts(zoo):
    """A few for a crowd, which has its other adapters already."""
    with warnings.catch_warnings(action="ignore"):
        zoo.add("dora", lora(use_dora=True, modules_to_save=["norm"]))
        zoo.add("grown", lora(modules_to_save=_ENDS), size=GROWN)
        zoo.add("shrunk", lora(), size=SHRUNK)
    beside(zoo, "grown", "marked", with_new_tokens)
