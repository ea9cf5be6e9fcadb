"""Starts the web app. `python app.py` is `sdfast ui`, and takes the same flags."""

import sys

from sdfast.cli.main import main

if __name__ == "__main__":
    main(["ui", *sys.argv[1:]])
