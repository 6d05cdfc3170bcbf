"""PEFT cannot load what MLX-LM saved, so `verify` gives it the folder that an export would."""

import json
from pathlib import Path

from safetensors.torch import save_file

from adapter_commons.identity.base_model import BaseModel
from adapter_commons.identity.peft_files import PeftFiles
from adapter_commons.sources.peft_layout import CONFIG_FILE, MLX_WEIGHTS_FILE, WEIGHTS_FILE
from adapter_server.kinds import KINDS, read_adapter


def as_peft(folder: Path, base: BaseModel, scratch: Path) -> Path:
    """Fills the new folder `scratch`. Files such as a chat template are linked into it."""
    files = PeftFiles({"task_type": "CAUSAL_LM"})
    for part in read_adapter(folder, base).stored:
        if part.kind in KINDS:
            stored = PeftFiles(dict(part.config), dict(part.tensors), part.peft_type)
            KINDS[part.kind].export(stored, files, base)
    scratch.mkdir()
    for file in folder.iterdir():
        if file.name not in (CONFIG_FILE, MLX_WEIGHTS_FILE):
            (scratch / file.name).symlink_to(file.absolute())
    (scratch / CONFIG_FILE).write_text(json.dumps(files.config))
    save_file(
        {key: each.contiguous() for key, each in files.tensors.items()}, scratch / WEIGHTS_FILE
    )
    return scratch
