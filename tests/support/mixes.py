"""PEFT's answer for a mix."""

import copy

import peft

from tests.support.models import load_model
from tests.support.zoo import Zoo


def with_pefts_sums(zoo, folder, sums):
    """A copy of `zoo` with one more LoRA for each of `sums`, which maps its name to its weights."""
    own = Zoo(zoo.model, folder)
    own.loras, own.prompts, own.options = map(copy.copy, (zoo.loras, zoo.prompts, zoo.options))
    for name, weights in sums.items():
        first, *others = weights
        model = peft.PeftModel.from_pretrained(load_model(zoo.model), zoo.loras[first], first)
        for other in others:
            model.load_adapter(zoo.loras[other], other)
        model.add_weighted_adapter([*weights], [*weights.values()], name, combination_type="cat")
        model.save_pretrained(folder, selected_adapters=[name], save_embedding_layers=False)
        own.loras[name] = folder / name
    return own
