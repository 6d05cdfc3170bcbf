"""Classifiers as PEFT saves them, and PEFT's logits for them."""

import threading
import zlib

import peft
import torch
import transformers

from tests.support.parity import random_tokens


class Classifiers:
    def __init__(self, model, folder):
        self.model, self.folder = model, folder
        self.folders = {}
        self._shapes, self._references = {}, {}
        self._loading = threading.Lock()

    def add(self, name, config, labels=3, size=None, noise=0.08):
        """`size` resizes the vocabulary, as adding a padding token does."""
        config.task_type, self._shapes[name] = "SEQ_CLS", (labels, size)
        torch.manual_seed(zlib.crc32(name.encode()))
        model = peft.get_peft_model(self._base(name), config)
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data = weight.data + noise * torch.randn_like(weight)
        model.save_pretrained(self.folder / name)
        self.folders[name] = self.folder / name
        return self.folder / name

    def logits(self, name, tokens, pad_token_id=None):
        # Two loads at once leave Transformers unable to tie weights, for the rest of the process.
        with self._loading:
            if name not in self._references:
                loaded = peft.PeftModel.from_pretrained(self._base(name), self.folders[name])
                self._references[name] = loaded.eval()
        model = self._references[name]
        if pad_token_id is not None:
            model.config.pad_token_id = pad_token_id
        with torch.no_grad():
            return model(input_ids=torch.tensor([tokens])).logits[0]

    def gap(self, server, name, seed=0):
        """The last input ends in padding."""
        prompts = [random_tokens(f"{name} {seed} {length}", length) for length in (3, 37)]
        prompts.append([*prompts[0], 0, 0])
        data = server.post("/classify", model=name, input=prompts)["data"]
        expected = torch.stack([self.logits(name, prompt) for prompt in prompts])
        return float((torch.tensor([each["logits"] for each in data]) - expected).abs().max())

    def _base(self, name):
        labels, size = self._shapes[name]
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            self.model, num_labels=labels, dtype="float32", attn_implementation="eager"
        )
        if size:
            model.resize_token_embeddings(size, mean_resizing=False)
        return model
