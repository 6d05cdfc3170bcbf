"""The facts about the base model that adapters are checked against."""

import re
from dataclasses import dataclass

import torch

from adapter_commons.errors import AdapterError, quote
from adapter_commons.identity.checkpoint import Checkpoint

# How the names of quantised copies end, as in `unsloth/Llama-3.2-1B-unsloth-bnb-4bit`.
_QUANTISED = re.compile(
    r"([-_.](unsloth|bnb|quantized|dynamic))*"
    r"([-_.]([48]-?bits?|int[48]|nf4|fp[48]|gptq|awq|w[48]a(8|16)|dynamic))+$"
)


@dataclass(frozen=True)
class CacheShape:
    """What the model keeps of each token, for keys and for values alike, in its widest layer."""

    layers: int
    heads: int
    head_size: int


@dataclass(frozen=True)
class BaseModel:
    checkpoint: Checkpoint
    served_names: tuple[str, ...]
    model_type: str
    embedding_width: int
    dtype: torch.dtype
    max_model_len: int
    cache_shape: CacheShape
    # How many token ids it has.
    vocabulary: int
    # vLLM's name for the method, if the weights are quantised.
    quantization: str | None = None
    # With the remedy, if no flag can give this model a prefix.
    why_no_prefix: str | None = None
    # Likewise, if this server cannot apply what an adapter has trained of the vision tower.
    why_no_tower: str | None = None
    # Whether each layer has an embedding of its own for every token id.
    has_layer_embeddings: bool = False
    # How many layers at the end use the keys and values of earlier ones. `cache_shape` lacks them.
    shared_layers: int = 0

    def check_finite(self, name: str, tensor: torch.Tensor) -> None:
        """One NaN in a batch spreads to other requests, so test what the engine will hold."""
        if not tensor.numel():
            return
        # One pass: the two extremes overflow first, and a NaN anywhere makes them NaN.
        extremes = torch.stack(tensor.aminmax())
        if extremes.to(self.dtype).isfinite().all():
            return
        if not extremes.isfinite().all():
            raise AdapterError(
                f"{quote(name)} holds NaN or infinite values; use a checkpoint from before the "
                "training diverged"
            )
        raise AdapterError(
            f"{quote(name)} holds values too large for {self.dtype}; restart with "
            "--dtype bfloat16 or --dtype float32"
        )

    def mismatch_warnings(self, trained_on: str | None) -> tuple[str, ...]:
        """Shapes cannot tell sibling models apart, and a name is only a hint: so warn."""
        if not (mismatch := self.mismatch(trained_on)):
            return ()
        names = (str(trained_on), self.checkpoint.source, *self.served_names)
        own, *served = (_QUANTISED.sub("", _short_name(name).lower()) for name in names)
        if own not in served:
            return (f"{mismatch}; make sure that they are the same weights",)
        weights = f"quantised ({self.quantization})" if self.quantization else "unquantised"
        return (
            f"{mismatch}, which is that model in another precision. It is applied to the server's "
            f"{weights} weights, so its answers can differ from those in training; evaluate it "
            "on this server",
        )

    def mismatch(self, trained_on: str | None) -> str | None:
        source = self.checkpoint.source
        served = {_short_name(name).lower() for name in (source, *self.served_names)}
        if not trained_on or _short_name(trained_on).lower() in served:
            return None
        return (
            f"its config names the base model {quote(_short_name(trained_on))}, but the server "
            f"runs {quote(_short_name(source))}"
        )


def _short_name(model: str) -> str:
    """The last part of a Hub id or a path, or the model of a snapshot in the Hub's cache."""
    if cached := re.search(r"models--[^/\\]+?--([^/\\]+)", model):
        return cached[1]
    return re.split(r"[/\\]", model.rstrip("/\\"))[-1]
