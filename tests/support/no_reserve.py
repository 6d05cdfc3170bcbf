"""The command, with packed copies however little room the test's machine has left."""

from adapter_commons.store import packed
from adapter_server.cli import main

if __name__ == "__main__":
    packed._FREE_BYTES = 0
    main()
