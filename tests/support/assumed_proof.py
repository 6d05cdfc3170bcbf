"""The command, for a model that counts as proved. The test then compares it with PEFT itself."""

from adapter_server.cli import main
from adapter_server.proof import memory
from adapter_server.proof.verdict import Outcome, Verdict


def as_proved(_key):
    return Verdict(Outcome.EXACT)


if __name__ == "__main__":
    memory.recall = as_proved
    main()
