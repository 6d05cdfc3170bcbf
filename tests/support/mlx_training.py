"""Run with MLX-LM on the path: makes adapters, and saves MLX's own logprobs with each.

Its argument is a JSON list of jobs. A job has `model`, `folder`, `tokens` and arguments of
`mlx_lm.lora`. With `iters` it is trained. Otherwise it is noise, which moves every layer.
"""

import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm import lora, utils
from mlx_lm.tuner.utils import linear_to_lora_layers, load_adapters


def train(arguments):
    data = Path(arguments["adapter_path"] + "-data")
    data.mkdir()
    lines = [json.dumps({"text": f"Is {number} a number? Yes."}) for number in range(4)]
    for name in ("train.jsonl", "valid.jsonl"):
        (data / name).write_text("\n".join(lines))
    usual = {"train": True, "data": str(data), "batch_size": 2, "val_batches": 1, "save_every": 2}
    lora.run(SimpleNamespace(**arguments | usual))


def make_up(arguments):
    model = utils.load_model(Path(arguments["model"]))[0]
    model.freeze()
    parameters, is_dora = arguments["lora_parameters"], arguments["fine_tune_type"] == "dora"
    ends = parameters.pop("ends", ())
    linear_to_lora_layers(model, arguments["num_layers"], parameters, is_dora)
    names = [name for name, _ in model.named_modules() if name.rpartition(".")[2] in ends]
    linear_to_lora_layers(model, 0, parameters | {"keys": names}, is_dora)
    mx.random.seed(0)
    tensors = {}
    for key, tensor in tree_flatten(model.trainable_parameters()):
        noise = mx.random.normal(tensor.shape)
        tensors[key] = tensor * (1 + noise / 10) if key.endswith(".m") else tensor + noise / 100
    if ends:
        inner = {match[1] for key in tensors if (match := re.search(r"\.\d+\.(.+)\.\w+$", key))}
        parameters["keys"] = [*names, *sorted(inner)]
    (folder := Path(arguments["adapter_path"])).mkdir()
    utils.save_config(dict(arguments), folder / "adapter_config.json")
    mx.save_safetensors(str(folder / "adapters.safetensors"), tensors)


def logprobs(model, tokens):
    logits = model(mx.array([tokens]))[0].astype(mx.float32)
    return logits - mx.logsumexp(logits, axis=-1, keepdims=True)


def main(job):
    folder, tokens = job.pop("folder"), job.pop("tokens")
    arguments = lora.CONFIG_DEFAULTS | {"num_layers": -1, "adapter_path": folder} | job
    (train if "iters" in job else make_up)(arguments)
    model = utils.load_model(Path(job["model"]))[0]
    rows = {"base": logprobs(model, tokens)}
    load_adapters(model, folder).eval()
    mx.save_safetensors(f"{folder}.safetensors", rows | {"adapted": logprobs(model, tokens)})


if __name__ == "__main__":
    for each in json.loads(sys.argv[1]):
        main(each)
