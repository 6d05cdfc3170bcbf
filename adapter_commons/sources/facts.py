"""An export's `adapter_server.json`, which holds what PEFT's config has no place for."""

from pathlib import Path

from pydantic import NonNegativeInt, ValidationError

from adapter_commons.errors import AdapterError, first_complaint
from adapter_commons.identity.options import Options
from adapter_commons.sources.peft_folder import read_text
from adapter_commons.sources.peft_layout import FACTS_FILE


class Facts(Options, frozen=True):
    # Set to None, it says that the classifier has no padding token.
    pad_token_id: NonNegativeInt | None = None
    is_text_only: bool = False


def read_facts(folder: Path) -> Facts:
    if not (file := folder / FACTS_FILE).is_file():
        return Facts()
    try:
        return Facts.model_validate_json(read_text(file))
    except ValidationError as error:
        raise AdapterError(
            f"{FACTS_FILE} is not valid ({first_complaint(error)}); export the adapter again"
        ) from error
