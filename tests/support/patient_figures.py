"""The command, whose descriptions wait for their figures however slow the test's machine is."""

from adapter_server.cli import main
from adapter_server.releases import figures

if __name__ == "__main__":
    figures._PATIENCE_SECONDS = 60
    main()
