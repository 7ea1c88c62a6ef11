"""The `kiln` command, for a Kiln that pip installed."""

import os
import sys
from pathlib import Path


def main() -> None:
    command = Path(__file__).parent / "bin/kiln"
    if not command.exists():
        sys.exit("error: this package was built without the kiln command")
    os.execv(command, [str(command), *sys.argv[1:]])


if __name__ == "__main__":
    main()
