"""Run the command line as `python -m glyphsafe`."""

from .cli import main

if __name__ == "__main__":
    main()
