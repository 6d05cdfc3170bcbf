"""A norm and an MLP with scales, and what they must give, without vLLM."""

import torch
from torch.nn.functional import layer_norm, linear

from lora_bridge.lora.scaling import ScaledLinear, ScaledNorm, Scaling

WIDTH, TOKENS = 16, 12


class ScaledBlock(torch.nn.Module):
    """It has two slots, and the LoRAs 1 to 3."""

    def __init__(self, device, *, is_eager):
        super().__init__()
        torch.manual_seed(0)
        self.norm = torch.nn.LayerNorm(WIDTH, device=device).requires_grad_(False)
        self.linear = torch.nn.Linear(WIDTH, WIDTH, device=device).requires_grad_(False)
        self.norm.weight.normal_()[0] = 0
        self.scaling = Scaling(2, TOKENS, torch.device(device), is_eager=is_eager)
        self.scaled_norm = ScaledNorm(self.scaling, self.norm, 1)
        self.scaled = ScaledLinear(self.scaling, WIDTH, WIDTH, torch.float32)
        targets = [*vars(self.scaled).values(), self.scaled_norm.weight, self.scaled_norm.shift]
        # Each leaves out another, which a slot must then forget.
        self.vectors = {
            n: torch.randn(5, WIDTH).index_fill(0, torch.tensor(n), 0) for n in (1, 2, 3)
        }
        for lora_id, rows in self.vectors.items():
            given = zip(targets, rows, strict=True)
            self.scaling.load(lora_id, {target: row for target, row in given if row.any()})

    def forward(self, x):
        x = self.scaled_norm.run(self.norm.forward, x)
        return self.scaled.run(
            lambda x, bias: linear(x, self.linear.weight, bias), x, self.linear.bias
        )

    def expected(self, x, lora_ids):
        """Rows behind `lora_ids` are padding, and have no LoRA."""
        ids = [*lora_ids, *[0] * (len(x) - len(lora_ids))]
        vectors = torch.stack([self.vectors.get(each, torch.zeros(5, WIDTH)) for each in ids])
        scale, shift, inputs, weight, bias = vectors.to(x.device).unbind(1)
        x = layer_norm(x, [WIDTH]) * (self.norm.weight + weight) + self.norm.bias + bias
        return linear(x * (1 + inputs), self.linear.weight) * (1 + scale) + self.linear.bias + shift


MAPPINGS = [[0, 0, 0], [1, 0, 2, 2, 9], [3] * TOKENS, [1, 3], [0, 0], [2, 0, 1]]
