"""`python -m goalagent`."""

from goalagent.cli import main

if __name__ == "__main__":
    main(prog_name="goalagent")
