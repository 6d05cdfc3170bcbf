"""Embedders and rerankers as sentence-transformers saves them, and its answers for them."""

import threading
import zlib

import peft
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer.modules import (
    Dense,
    Normalize,
    Pooling,
    Transformer,
)

PROMPTS = {"query": "Question: ", "document": "Passage: "}
PAIR_TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}Is it relevant?"
PLAIN_TEXT = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
_EXACT = {"dtype": "float32", "attn_implementation": "eager"}
# Two loads at once leave Transformers unable to tie weights, for the rest of the process.
_loading = threading.Lock()


def sentence_model(model, mode="lasttoken", *, chat=True, length=None, dense=None, **options):
    """Without an adapter. `options` are those of `SentenceTransformer` and its modules."""
    plain = {"modality_config": PLAIN_TEXT, "module_output_name": "token_embeddings"}
    own = options.pop("first", {}) | ({} if chat else plain)
    first = Transformer(str(model), model_kwargs=dict(_EXACT), max_seq_length=length, **own)
    width = first.get_embedding_dimension()
    modules = [first, Pooling(width, mode, options.pop("include_prompt", True))]
    modules += [Dense(width, dense)] if dense else []
    modules += [Normalize()] if options.pop("normalize", True) else []
    return SentenceTransformer(modules=modules, device="cpu", **options)


class Embedders:
    def __init__(self, model, folder):
        self.model, self.folder = model, folder
        self.folders = {}
        # The models as they were saved, and as they load again.
        self.trained, self._references = {}, {}

    def add(self, name, mode="lasttoken", config=None, **options):
        """`options` are those of `sentence_model`."""
        torch.manual_seed(zlib.crc32(name.encode()))
        model = sentence_model(self.model, mode, **options)
        return self._save(name, model, config or _lora("FEATURE_EXTRACTION"))

    def add_reranker(self, name, *, by_tokens=True, labels=1, task="CAUSAL_LM", **options):
        """It scores by the logits of two tokens, or else with a classifier's head."""
        torch.manual_seed(zlib.crc32(name.encode()))
        options |= {"device": "cpu", "model_kwargs": dict(_EXACT)}
        if by_tokens:
            model = _token_reranker(self.model, **options)
            return self._save(name, model, _lora(task))
        plain = {"text": {"method": "forward", "method_output_name": "logits"}}
        first = Transformer(
            str(self.model),
            transformer_task="sequence-classification",
            model_kwargs=options.pop("model_kwargs"),
            config_kwargs={"num_labels": labels},
            max_seq_length=options.pop("max_length", None),
            modality_config=plain,
            module_output_name="scores",
            **options.pop("first", {}),
        )
        model = CrossEncoder(modules=[first], **options)
        return self._save(name, model, _lora("SEQ_CLS", modules_to_save=["score"]))

    def add_bare(self, name, config=None):
        """A PEFT folder that says nothing of its pooling, as RepLLaMA's."""
        torch.manual_seed(zlib.crc32(name.encode()))
        bare = transformers.AutoModel.from_pretrained(self.model, **_EXACT)
        model = _with_noise(peft.get_peft_model(bare, config or _lora("FEATURE_EXTRACTION")))
        model.save_pretrained(self.folder / name)
        self._references[name] = model.eval()
        return self.folder / name

    def reference(self, name):
        """Loaded from the saved folder, as a user would."""
        with _loading:
            if name not in self._references:
                is_reranker = "CrossEncoder" in self._settings(name)
                kind = CrossEncoder if is_reranker else SentenceTransformer
                options = {"device": "cpu", "model_kwargs": dict(_EXACT)}
                self._references[name] = kind(str(self.folders[name]), **options)
        return self._references[name]

    def vectors(self, name, texts, **options):
        model = self.reference(name)
        return model.encode(texts, batch_size=1, convert_to_tensor=True, **options)

    def scores(self, name, pairs, **options):
        model = self.reference(name)
        return model.predict(pairs, batch_size=1, convert_to_tensor=True, **options)

    def hidden_states(self, name, tokens):
        """Of a bare folder."""
        with torch.no_grad():
            return self._references[name](input_ids=torch.tensor([tokens])).last_hidden_state[0]

    def _settings(self, name):
        return (self.folders[name] / "config_sentence_transformers.json").read_text()

    def _save(self, name, model, config):
        model.add_adapter(config)
        _with_noise(model).save_pretrained(str(self.folder / name), create_model_card=False)
        self.folders[name], self.trained[name] = self.folder / name, model
        return self.folder / name


def _token_reranker(model, model_kwargs, max_length=None, **options):
    first = Transformer(
        str(model),
        transformer_task="text-generation",
        model_kwargs=model_kwargs,
        processor_kwargs={"chat_template": PAIR_TEMPLATE},
        max_seq_length=max_length,
    )
    return CrossEncoder(modules=[first, LogitScore(true_token_id=70, false_token_id=80)], **options)


def _lora(task, **options):
    targets = ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj"]
    return peft.LoraConfig(task_type=task, r=4, lora_alpha=8, target_modules=targets, **options)


def _with_noise(model):
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data + 0.08 * torch.randn_like(weight)
    return model


def scores_of(server, model, query, documents, **body):
    reply = server.post("/score", model=model, queries=query, documents=documents, **body)
    return torch.tensor([each["score"] for each in reply["data"]])
