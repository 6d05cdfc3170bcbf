"""A batch with another adapter for each prompt, and the same in vLLM 0.9's words.

python examples/python_api.py
"""

from importlib.resources import files

# For vLLM 0.9 these came from vllm, vllm.lora.request and vllm.prompt_adapter.request.
from adapter_server import LLM, LoRARequest, PromptAdapterRequest, SamplingParams

adapters = files("adapter_server.demo") / "adapters"
llm = LLM(
    "HuggingFaceTB/SmolLM2-135M-Instruct", enable_prompt_adapter=True, max_prompt_adapter_token=16
)
llm.add_adapter("mood", str(adapters / "mood"))
llm.add_adapter("topic", str(adapters / "topic"))

greedy = SamplingParams(temperature=0, max_tokens=16)
chat = [{"role": "user", "content": "The soup was terrible."}]
names = [None, "mood", "topic", "topic+mood"]
for name, output in zip(names, llm.chat([chat] * 4, greedy, adapter=names), strict=True):
    print(f"{name}: {output.outputs[0].text!r}")

(output,) = llm.generate(
    llm.get_tokenizer().apply_chat_template(chat, tokenize=False, add_generation_prompt=True),
    greedy,
    lora_request=LoRARequest("topic", 1, str(adapters / "topic")),
    prompt_adapter_request=PromptAdapterRequest("mood", 1, str(adapters / "mood"), 16),
)
print(f"by request objects: {output.outputs[0].text!r}")
