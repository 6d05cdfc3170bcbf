"""What the tests of backups and purges share."""

import random
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

from adapter_commons.errors import ConflictError, NotFoundError
from tests.support.parity import TOLERANCES, gap_to_peft, random_tokens

PROMPT = random_tokens("upkeep", 12)


def assert_answers_as(server, model, zoo, folder):
    """`folder` is the zoo's name for the adapter."""
    choice = server.complete(model, PROMPT)["choices"][0]
    assert gap_to_peft(zoo, folder, PROMPT, choice) <= TOLERANCES["float32"], (model, folder)


def files_with(needle, *folders):
    files = (file for folder in folders for file in Path(folder).rglob("*") if file.is_file())
    return [file for file in files if needle in file.read_bytes() or needle in bytes(file)]


def flip(file, at=-1):
    content = bytearray(file.read_bytes())
    content[at] ^= 1
    file.write_bytes(content)


@contextmanager
def storm(change, threads=2, most=3000):
    """Calls `change` with a generator of random numbers, again and again. Yields the calls."""
    stop, made, failures = threading.Event(), [], []

    def rage(seed):
        numbers = random.Random(seed)
        try:
            while not stop.is_set() and len(made) < most:
                with suppress(NotFoundError, ConflictError):
                    change(numbers)
                    made.append(seed)
        except BaseException as error:
            failures.append(error)

    workers = [threading.Thread(target=rage, args=[seed]) for seed in range(threads)]
    for worker in workers:
        worker.start()
    try:
        yield made
    finally:
        stop.set()
        for worker in workers:
            worker.join()
    assert failures == []


def state_after(events):
    """Each name's current version, digests, aliases and traffic, as its last event has them."""
    last = {event.name: event.after for event in events if not event.action.endswith("_key")}
    fields = ("current", "versions", "aliases", "traffic")
    return {name: [after[f] for f in fields] for name, after in last.items() if name and after}
