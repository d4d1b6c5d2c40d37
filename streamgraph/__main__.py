"""`python -m streamgraph` is the command line."""

from streamgraph.cli import main

if __name__ == "__main__":
    main(prog_name="streamgraph")
