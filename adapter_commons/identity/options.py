"""What an adapter's files leave open, and whoever adds it decides."""

from pydantic import BaseModel, Field

from adapter_commons.errors import AdapterError


class Options(BaseModel, frozen=True):
    task: int | None = Field(
        default=None, ge=0, description="The task of a multitask prompt, counted from 0."
    )
    scale: float | None = Field(
        default=None, gt=0, allow_inf_nan=False, description="Multiplies a soft prompt's rows."
    )

    def allow_only(self, *names: str) -> None:
        """An option that would have no effect is a mistake about what the adapter is."""
        for name, owners in (("task", "multitask prompts"), ("scale", "soft prompts")):
            if name not in names and getattr(self, name) is not None:
                raise AdapterError(f"only {owners} take a {name}; leave it out")


NO_OPTIONS = Options()
