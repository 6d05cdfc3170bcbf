"""vLLM 0.9's way to name a prompt adapter."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PromptAdapterRequest:
    prompt_adapter_name: str
    prompt_adapter_id: int
    prompt_adapter_local_path: str
    prompt_adapter_num_virtual_tokens: int

    @property
    def name(self) -> str:
        return self.prompt_adapter_name

    @property
    def adapter_id(self) -> int:
        return self.prompt_adapter_id

    @property
    def local_path(self) -> str:
        return self.prompt_adapter_local_path
