"""An export's `adapter_server.json`, which holds what PEFT's config has no place for."""

from pathlib import Path

from pydantic import NonNegativeInt

from adapter_commons.identity.options import Options
from adapter_commons.sources.peft_folder import read_text, validating
from adapter_commons.sources.peft_layout import FACTS_FILE


class Facts(Options, frozen=True):
    # An explicit null says that the classifier has no padding token.
    pad_token_id: NonNegativeInt | None = None
    is_text_only: bool = False


def read_facts(folder: Path) -> Facts:
    if not (file := folder / FACTS_FILE).is_file():
        return Facts()
    with validating(FACTS_FILE, "export the adapter again"):
        return Facts.model_validate_json(read_text(file))
