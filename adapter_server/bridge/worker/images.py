"""Which positions of a prompt are an image's, and how PEFT treats those behind a soft prompt."""

from dataclasses import fields, replace
from typing import Any

from vllm.multimodal.inputs import PlaceholderRange

from adapter_server.bridge.contract import worker as patches


class _LikeText(PlaceholderRange):
    """Behind a soft prompt, PEFT hands Transformers embeddings and no ids or token types.

    An image's positions then count up as those of a text do, and look only backwards. That is how
    the soft prompt was trained.
    """

    def extract_embeds_range(self) -> list[tuple[int, int]]:
        return []


def treat_like_text(request: Any) -> None:
    """`request` is a `NewRequestData`. The scheduler may share its features, so they are copied."""

    def marked(place: Any) -> _LikeText:
        return _LikeText(**{field.name: getattr(place, field.name) for field in fields(place)})

    request.mm_features = [
        replace(feature, mm_position=marked(feature.mm_position))
        for feature in request.mm_features or ()
    ]


def count_positions_like_peft(model: Any) -> None:
    """For a model that gives an image's rows and columns positions of their own."""

    @patches.IMAGE_POSITIONS.around(model)
    def without_marked(positions: Any, tokens: list[int], features: list[Any]) -> Any:
        return positions(tokens, [f for f in features if not isinstance(f.mm_position, _LikeText)])


def token_positions(request: Any) -> list[bool]:
    """For each position of its prompt, whether it is a token. Empty if all are."""
    is_token = list(request.prompt_is_token_ids or ())
    for place in (feature.mm_position for feature in request.mm_features or ()):
        is_token = is_token or [True] * len(request.prompt_token_ids)
        own = [False] * place.length if place.is_embed is None else (~place.is_embed).tolist()
        is_token[place.offset : place.offset + place.length] = own
    return is_token
