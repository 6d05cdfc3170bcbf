"""Which modules a config has PEFT adapt. PEFT ignores the saved tensors of any other."""

from pydantic import PrivateAttr

from adapter_commons.sources.peft_folder import PeftConfig
from lora_bridge.patterns import Patterns

_LAYER = r"(?:^|\.){}\.(?P<layer>\d+)\."


class TargetsConfig(PeftConfig, frozen=True):
    # A string is a regular expression for the whole name. A list has the ends of names.
    target_modules: str | list[str] | None = None
    exclude_modules: str | list[str] | None = None
    layers_to_transform: int | list[int] | None = None
    layers_pattern: str | list[str] | None = None
    # The ends of parameters' names. PEFT sets it by itself for experts and their routers.
    target_parameters: list[str] | None = None

    _patterns: Patterns = PrivateAttr(default_factory=Patterns)

    def targets(self, module: str) -> bool:
        if self.targets_parameter(f"{module}.weight"):
            return True
        return not self._matches(self.exclude_modules, module) and self._includes(module)

    def targets_parameter(self, name: str) -> bool:
        return bool(self.target_parameters) and self._matches(self.target_parameters, name)

    def _includes(self, module: str) -> bool:
        wanted, layers = self.target_modules, self.layers_to_transform
        if wanted is None or wanted == "all-linear":
            return True
        if isinstance(wanted, str) or module in wanted or layers in (None, []):
            return self._matches(wanted, module)
        kept = layers if isinstance(layers, list) else [layers]
        return self._matches(wanted, module) and self._layer_of(module) in kept

    def _layer_of(self, module: str) -> int | None:
        names = self.layers_pattern or [r"(?<=\.)[^.]*"]
        for name in [names] if isinstance(names, str) else names:
            if found := self._patterns.match("search", name, module, _LAYER):
                return int(found["layer"]) if found["layer"] else None
        return None

    def _matches(self, given: str | list[str] | None, module: str) -> bool:
        if isinstance(given, str):
            return bool(self._patterns.match("fullmatch", given, module))
        names = module.split(".")
        return any(".".join(names[at:]) in (given or ()) for at in range(len(names)))
