"""The arguments that ms-swift saves beside an adapter. Nothing else says how it wrote chats."""

from pathlib import Path

from pydantic import AliasChoices, BaseModel, Field, ValidationError

from adapter_commons.errors import AdapterError, first_complaint
from adapter_commons.identity.classes import ProblemType
from adapter_commons.sources.peft_folder import read_text
from adapter_commons.sources.peft_layout import SWIFT_FILES


class SwiftArguments(BaseModel, frozen=True):
    template: str | None = Field(None, validation_alias=AliasChoices("template", "template_type"))
    # With "jinja", training used the tokenizer's template, and not ms-swift's of that name.
    template_backend: str | None = None
    system: str | None = None
    use_chat_template: bool | None = None
    response_prefix: str | None = None
    problem_type: ProblemType | None = None


def read_swift(folder: Path) -> SwiftArguments | None:
    """Other scripts save an `args.json` too, but not with both a template and a system prompt."""
    for file in filter(Path.is_file, (folder / name for name in SWIFT_FILES)):
        text = read_text(file)
        if '"system"' in text and ('"template"' in text or '"template_type"' in text):
            try:
                return SwiftArguments.model_validate_json(text)
            except ValidationError as error:
                raise AdapterError(
                    f"{file.name} is not valid ({first_complaint(error)}), so its system prompt "
                    "cannot be read; correct or remove the file"
                ) from error
    return None
