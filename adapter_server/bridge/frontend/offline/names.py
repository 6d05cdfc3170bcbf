"""vLLM's own classes and helpers, as `LLM` takes, returns and uses them."""

from vllm.lora.request import LoRARequest as LoRARequest
from vllm.outputs import RequestOutput as RequestOutput
from vllm.renderers.inputs.preprocess import conversation_to_seq as conversation_to_seq
from vllm.renderers.inputs.preprocess import prompt_to_seq as prompt_to_seq
from vllm.sampling_params import SamplingParams as SamplingParams
from vllm.utils.system_utils import set_ulimit as set_ulimit
