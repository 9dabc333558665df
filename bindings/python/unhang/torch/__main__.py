"""`python -m unhang.torch build`: compiles `torch.ops.unhang` ahead of a job."""

import argparse
import sys

import unhang

from ._ops import build, load_ops


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m unhang.torch",
        description="Builds torch.ops.unhang for the installed PyTorch, and prints the library's "
        "path. It heeds CXX, CXXFLAGS and TORCH_EXTENSIONS_DIR.",
    )
    parser.add_argument("command", choices=["build"])
    parser.parse_args()
    try:
        load_ops()
    except unhang.Error as error:
        sys.exit(f"unhang: {error}")
    print(build())


if __name__ == "__main__":
    main()
