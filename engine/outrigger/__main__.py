import sys

from outrigger.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
