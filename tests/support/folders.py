"""Edits an adapter's folder in place."""

import json

from safetensors.torch import load_file, save_file

from adapter_commons.sources.peft_layout import CONFIG_FILE, WEIGHTS_FILE


def edit_config(folder, **changes):
    file = folder / CONFIG_FILE
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_tensors(folder, changes):
    """None removes a tensor."""
    tensors = tensors_of(folder) | changes
    save_file({key: t for key, t in tensors.items() if t is not None}, folder / WEIGHTS_FILE)


def rename_keys(folder, old, new):
    renamed = {key.replace(old, new): tensor for key, tensor in tensors_of(folder).items()}
    save_file(renamed, folder / WEIGHTS_FILE)


def tensors_of(folder):
    return {key: tensor.clone() for key, tensor in load_file(folder / WEIGHTS_FILE).items()}
