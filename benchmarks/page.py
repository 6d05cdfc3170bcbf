"""Prints results, and writes each into the docs if they have two comments that bear its name."""

import re
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version

import cpuinfo
import matplotlib.pyplot as plt
import psutil
import torch
import vllm

from adapter_cpu.native.tiles import MULTIPLIES_BFLOAT16
from tests.support.server import ROOT

_DOCS = ROOT / "docs"
plt.switch_backend("svg")
plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "0", "font.size": 9})


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def bars(name: str, panels: Mapping[str, Mapping[str, float]], axis: str) -> str:
    """One panel of horizontal bars for each entry. Returns the Markdown that shows it."""
    height = 0.8 + 0.25 * max(map(len, panels.values()))
    figure, axes = plt.subplots(1, len(panels), sharey=True, figsize=(9, height), squeeze=False)
    for plot, (title, values) in zip(axes[0], panels.items(), strict=True):
        colours = ["tab:blue" if "Adapter Server" in side else "tab:gray" for side in values]
        plot.bar_label(plot.barh(list(values), list(values.values()), color=colours), fmt=" %.2f")
        plot.set(title=title, xlabel=axis)
        plot.margins(x=0.2)
        plot.spines[["top", "right"]].set_visible(False)
    axes[0][0].invert_yaxis()
    (_DOCS / "plots").mkdir(exist_ok=True)
    figure.savefig(_DOCS / "plots" / f"{name}.svg", bbox_inches="tight", metadata={"Date": None})
    return f"![{axis}](plots/{name}.svg)"


def write(name: str, parts: Sequence[str]) -> None:
    text = "\n\n".join([*parts, f"Measured on {_machine()}."])
    print(text, flush=True)
    between = re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- /{name} -->)", re.DOTALL)
    for page in _DOCS.glob("*.md"):
        if between.search(old := page.read_text()):
            page.write_text(between.sub(lambda _: f"{text}\n", old))


def _kind() -> str:
    if torch.cuda.is_available():
        return "GPU"
    return f"{torch.backends.cpu.get_cpu_capability()}{' with bfloat16' * MULTIPLIES_BFLOAT16}"


def _machine() -> str:
    # A virtual machine may give every generation of a CPU the same brand.
    cpu = "{brand_raw}, family {family}".format(**cpuinfo.get_cpu_info())
    device = f"{psutil.cpu_count()} cores of {cpu}"
    if torch.cuda.is_available():
        device = torch.cuda.get_device_name()
    return f"{device} ({_kind()}), vLLM {vllm.__version__}, PEFT {version('peft')}"
