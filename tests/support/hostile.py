"""Adapters whose values are finite, and so accepted, but overflow in a float32 forward pass."""

import peft

from tests.support.zoo import Zoo

# The one token on which `rare` overflows.
RARE_TOKEN = 300


def hostile_adapters(model, folder):
    """Their folders, by name."""
    zoo = Zoo(model, folder)

    def lora(name, noise, before_saving=None, **options):
        config = peft.LoraConfig(r=4, lora_alpha=4, **options)
        zoo.add(name, config, noise=noise, before_saving=before_saving)

    def blow_up_one_token(model):
        for key, weight in model.named_parameters():
            if "lora_embedding_A" in key:
                weight.data[:, RARE_TOKEN] = 3e38
            elif "lora_embedding_B" in key:
                weight.data.fill_(1)

    lora("diverged", 1e9, target_modules="all-linear")
    lora("hot-head", 1e20, target_modules=["lm_head"])
    # No NaN comes of this one: the last norm gives zeros.
    lora("flat", 1e12, target_modules=["down_proj"], layers_to_transform=[1])
    lora("rare", 0.001, blow_up_one_token, target_modules=["embed_tokens"])
    zoo.add("hot-prefix", peft.PrefixTuningConfig(num_virtual_tokens=9), noise=5e37)
    return zoo.loras | zoo.prompts
