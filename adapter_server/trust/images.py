"""The chat by which `verify` compares an adapter's trained vision tower with PEFT's."""

import base64
import io
from collections.abc import Callable

import torch
import transformers
from PIL import Image

from adapter_server.client.api import Json

_QUESTION = {"type": "text", "text": "Describe the image."}
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


def chat_about_image(chat: Callable[[list[Json]], Json], base_source: str) -> Json:
    """The server's choice, with the rest of what Transformers needs to score it as `image`."""
    bands = (Image.radial_gradient("L"), *(Image.linear_gradient("L").rotate(a) for a in (0, 90)))
    image, file = Image.merge("RGB", bands), io.BytesIO()
    image.save(file, "png")
    url = {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"}
    choice = chat(
        [{"role": "user", "content": [{"type": "image_url", "image_url": url}, _QUESTION]}]
    )

    # Transformers would take a generated mark for a part of the image.
    mark = transformers.AutoConfig.from_pretrained(base_source).image_token_id
    end = [*choice["token_ids"], mark].index(mark)
    choice |= {key: choice[key][:end] for key in ("token_ids", "scores")}
    is_image = torch.tensor([choice["prompt_token_ids"] + choice["token_ids"]]) == mark
    inputs = transformers.AutoProcessor.from_pretrained(base_source).apply_chat_template(
        [{"role": "user", "content": [{"type": "image", "image": image}, _QUESTION]}],
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    del inputs["input_ids"], inputs["attention_mask"]
    types = {key: is_image.long() for key in _TOKEN_TYPES if key in inputs}
    return choice | {"image": {**inputs, **types}}
