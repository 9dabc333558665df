#!/usr/bin/env python3
"""Checks the C ABI and the public Python names against their records in interfaces/.

Anything removed or changed fails, and additions pass. Run it with a Python that has unhang
installed. After adding to an interface, run it with --record, so that the addition is held too.
"""

import argparse
import importlib
import sys
from pathlib import Path

from interface_record import abi, python

ROOT = Path(__file__).resolve().parent.parent
HEADING = "# Written by scripts/interfaces.py --record. Lines may be added, and never taken back.\n"


def load(path):
    lines = path.read_text().splitlines()
    return dict(line.split(": ", 1) for line in lines if line and not line.startswith("#"))


def save(path, facts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(HEADING + "".join(f"{name}: {fact}\n" for name, fact in facts.items()))


def breaks(recorded, facts, is_compatible):
    for name, old in recorded.items():
        if name not in facts:
            yield f"{name} was removed"
        elif not is_compatible(old, facts[name]):
            yield f"{name} was changed\n    from {old}\n    to   {facts[name]}"


def settle(path, survey, is_compatible, arguments):
    """Checks or writes one record, and returns what is wrong."""
    facts, problems, unseen = survey
    if not path.exists() and not arguments.record:
        return [f"{path} is missing; write it with --record"]
    recorded = load(path) if path.exists() and not arguments.allow_breaks else {}
    for module, why in unseen.items():
        if arguments.record:
            problems.append(f"{module} cannot be recorded: {why}")
        else:
            print(f"{path.name}: {module} was not checked: {why}")
        recorded = {k: v for k, v in recorded.items() if not f"{k}.".startswith(f"{module}.")}
    problems += breaks(recorded, facts, is_compatible)
    if problems:
        return problems
    if arguments.record:
        save(path, facts)
        print(f"{path.name}: {len(facts)} facts recorded")
    else:
        new = sum(recorded.get(name) != fact for name, fact in facts.items())
        print(f"{path.name}: {len(recorded)} facts hold, {new} are new")
    return []


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--record", action="store_true", help="write the records, unless that would hide a break")
    add("--allow-breaks", action="store_true", help="with --record: for a new major version")
    add("--only", choices=["abi", "python"], help="leave the other record alone")
    add("--records", type=Path, default=ROOT / "interfaces", help="the folder of the records")
    add("--header", type=Path, default=ROOT / "include/unhang.h")
    add("--library", type=Path, help="by default, the one in the Python package")
    add("--package", default="unhang")
    arguments = parser.parse_args()
    if arguments.allow_breaks and not arguments.record:
        parser.error("--allow-breaks needs --record")

    problems = []
    if arguments.only != "python":
        library = arguments.library or importlib.import_module(arguments.package).get_library()
        survey = abi.survey(arguments.header, library)
        problems += settle(arguments.records / "abi.txt", survey, str.__eq__, arguments)
    if arguments.only != "abi":
        survey = python.survey(arguments.package)
        path = arguments.records / "python.txt"
        problems += settle(path, survey, python.is_compatible, arguments)
    for problem in problems:
        print(f"error: {problem}", file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
