"""Tiny random models that take images, with the processors of their real families."""

import base64
import io

import numpy as np
import torch
import transformers
from PIL import Image

from tests.support.models import FIRST_MARK, LLAMA_LIKE, SPECIALS, VOCAB, WIDTH, byte_tokenizer

_TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}{% else %}IMAGE"
    "{% endif %}{% endfor %}{% endif %}\n{% endfor %}bot:"
)
_TEXT = {**LLAMA_LIKE, **SPECIALS, "vocab_size": VOCAB, "initializer_range": 0.08}
_TOWER = {"hidden_size": 64, "intermediate_size": 96, "initializer_range": 0.08}
_VIT = {**_TOWER, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 14}
_QWEN_MARKS = ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
_QWEN_IDS = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
# vLLM's Gemma 3 looks these up.
_NEWLINES = ["\n" * count for count in range(1, 5)]
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    **{f"linear_{part}_head_dim": 128 for part in ("key", "value")},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}


def _ids(*names):
    return {name: FIRST_MARK + at for at, name in enumerate(names)}


def _gemma3():
    marks = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    marks["image_token"] = "<image_soft_token>"
    window = {"sliding_window": 48, "layer_types": ["sliding_attention", "full_attention"]}
    config = transformers.Gemma3Config(
        text_config=_TEXT | window,
        vision_config=_VIT | {"image_size": 56, "vision_use_head": False},
        mm_tokens_per_image=4,
        **_ids("boi_token_index", "eoi_token_index", "image_token_index"),
    )
    tokenizer = byte_tokenizer(*marks.values(), extra_special_tokens=marks, words=_NEWLINES)
    images = transformers.Gemma3ImageProcessor(size={"height": 56, "width": 56})
    template = _TEMPLATE.replace("IMAGE", marks["boi_token"])
    return config, transformers.Gemma3Processor(images, tokenizer, template, image_seq_length=4)


def _gemma4(**text):
    marks = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    marks |= {"video_token": "<|video|>", "audio_token": "<|audio|>"}
    marks |= {"boa_token": "<|audio>", "eoa_token": "<audio|>"}
    tower = {"num_key_value_heads": 2, "head_dim": 32, "position_embedding_size": 256}
    config = transformers.Gemma4Config(
        text_config=_TEXT | {"global_head_dim": 128} | text,
        vision_config=_VIT | tower | {"patch_size": 16, "default_output_length": 70},
        **_ids(*(f"{name}_id" for name in list(marks)[:-1]), "eoa_token_index"),
    )
    sizes = {"max_soft_tokens": 70}
    return config, transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessor(**sizes),
        byte_tokenizer(*marks.values(), extra_special_tokens=marks),
        transformers.Gemma4VideoProcessor(**sizes),
        _TEMPLATE.replace("IMAGE", marks["image_token"]),
        image_seq_length=70,
    )


def _mistral3():
    config = transformers.Mistral3Config(
        text_config=_TEXT | {"model_type": "mistral", "sliding_window": None},
        vision_config=_VIT | {"model_type": "pixtral", "image_size": 112, "head_dim": 32},
        tie_word_embeddings=False,
        **_ids("image_token_index"),
    )
    images = transformers.PixtralImageProcessor(size={"longest_edge": 112}, patch_size=14)
    tokenizer = byte_tokenizer("[IMG]", "[IMG_BREAK]", "[IMG_END]")
    template = _TEMPLATE.replace("IMAGE", "[IMG]")
    return config, transformers.PixtralProcessor(images, tokenizer, 14, 2, template)


def _qwen(config_class, processor_class, video_class, text, tower):
    rope = {"rope_type": "default", "rope_theta": 1e4, **text.pop("rope")}
    config = config_class(
        text_config=_TEXT | text | {"rope_parameters": rope},
        vision_config=_TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": WIDTH} | tower,
        **_ids(*_QWEN_IDS),
    )
    size = {"shortest_edge": 56**2, "longest_edge": 128**2}
    sizes = {"size": size, "patch_size": tower["patch_size"]}
    return config, processor_class(
        transformers.Qwen2VLImageProcessor(**sizes),
        byte_tokenizer(*_QWEN_MARKS),
        video_class(**sizes),
        _TEMPLATE.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>"),
    )


def _qwen2_5_vl():
    return _qwen(
        transformers.Qwen2_5_VLConfig,
        transformers.Qwen2_5_VLProcessor,
        transformers.Qwen2VLVideoProcessor,
        {"num_attention_heads": 2, "rope": {"mrope_section": [8, 12, 12]}},
        {"patch_size": 14, "fullatt_block_indexes": [1]},
    )


def _qwen3(config_class, text, deep_layers):
    tower = {"num_position_embeddings": 64, "deepstack_visual_indexes": deep_layers}
    processors = (transformers.Qwen3VLProcessor, transformers.Qwen3VLVideoProcessor)
    return _qwen(config_class, *processors, text, tower | {"patch_size": 16})


def _qwen3_vl():
    rope = {"mrope_section": [12, 10, 10], "mrope_interleaved": True}
    return _qwen3(transformers.Qwen3VLConfig, {"rope": rope}, [0])


def _qwen3_5():
    rope = {"mrope_section": [3, 3, 2], "mrope_interleaved": True, "partial_rotary_factor": 0.25}
    return _qwen3(transformers.Qwen3_5Config, {**HYBRID, "rope": rope}, [])


WITH_IMAGES = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "mistral3": _mistral3,
    "qwen2_5_vl": _qwen2_5_vl,
    "qwen3_vl": _qwen3_vl,
    "qwen3_5": _qwen3_5,
}


def save_vision_model(model_type, folder, **changes):
    config, processor = WITH_IMAGES[model_type](**changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, weight in model.named_parameters():
        if "mm_input_projection" in name:  # Gemma 3 starts it at zero, so no image would count.
            weight.data.normal_(std=0.08)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def picture(seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(pixels).resize((96, 64), Image.Resampling.NEAREST)


def as_url(image):
    buffer = io.BytesIO()
    image.save(buffer, "png")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
