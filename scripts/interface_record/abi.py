"""The C ABI. Layouts and constants come from the compiler, and symbols from the library itself."""

import os
import re
import shlex
import subprocess
import tempfile
from pathlib import Path

# A name that ends a parameter, and so has no bearing on the ABI. A lone word is a type.
PARAMETER_NAME = re.compile(r"(?:(?<=\w )|(?<=\*))\w+(?=[,)])")


def survey(header, library):
    text = re.sub(r"/\*.*?\*/|//[^\n]*", "", Path(header).read_text(), flags=re.DOTALL)
    constants = re.findall(r"^#define (UNHANG_\w+) +\S", text, flags=re.MULTILINE)
    text = re.sub(r"^#ifdef __cplusplus.*?^#endif|^#[^\n]*", "", text, flags=re.DOTALL | re.M)
    declared, structs, problems = parse(" ".join(text.split()))
    numbers = measure(header, constants, structs)

    dynamic = output("readelf", "--dynamic", library)
    facts = {"soname": "".join(re.findall(r"\(SONAME\).*\[(.*)\]", dynamic)) or "none"}
    facts |= {f"constant {name}": numbers[name] for name in sorted(constants)}
    facts |= sorted(declared.items())
    for struct, fields in sorted(structs.items()):
        end = 0
        for field, kind in fields.items():
            offset, size = map(int, numbers[f"{struct}.{field}"].split())
            facts[f"field {struct}.{field}"] = f"{kind}, {size} bytes at {offset}"
            if offset != end:
                problems.append(f"{struct} has implicit padding before {field}")
            end = offset + size
        if int(numbers[struct]) != end:
            problems.append(f"{struct} has implicit padding at its end")
        if next(iter(fields)) != "size":
            facts[f"struct {struct}"] = f"{end} bytes, and cannot grow without a size field"

    symbols = output("nm", "--dynamic", "--defined-only", "--format=posix", library)
    exported = {line.split()[0] for line in symbols.splitlines()}
    functions = {name.split()[1] for name in declared if name.startswith("function ")}
    problems += [f"{name} is declared but not exported" for name in sorted(functions - exported)]
    problems += [f"{name} is exported but not declared" for name in sorted(exported - functions)]
    problems += [f"{name} lacks the prefix" for name in exported if not name.startswith("unhang_")]
    return facts, problems, {}


def parse(text):
    """Reads the few forms that cbindgen writes. Any other is a problem, so none goes unrecorded."""
    declared, structs, problems = {}, {}, []
    for statement in map(str.strip, re.findall(r"((?:[^;{]|\{[^}]*\})+);", text)):
        if found := re.fullmatch(r"typedef struct (\w+) \{(.*)\} \1", statement):
            fields = filter(None, map(str.strip, found[2].split(";")))
            structs[found[1]] = dict(map(name_and_type, fields))
        elif statement.startswith("typedef ") and "{" not in statement:
            name, kind = name_and_type(statement.removeprefix("typedef "))
            declared[f"type {name}"] = kind
        elif re.fullmatch(r"[\w *]+\(.*\)", statement):
            name, kind = name_and_type(statement)
            declared[f"function {name}"] = kind
        else:
            problems.append(f"cannot read the declaration {statement!r}")
    return declared, structs, problems


def name_and_type(declaration):
    declaration = re.sub(r"\( ", "(", declaration)
    name = re.search(r"(?<=\(\*)\w+(?=\))|\w+(?=\((?!\*)|\[|$)", declaration)
    kind = declaration[: name.start()] + declaration[name.end() :]
    return name[0], re.sub(r" (?=[,)])", "", PARAMETER_NAME.sub("", kind)).strip()


def measure(header, constants, structs):
    lines = [
        f'printf({name} < 0 ? "{name}=%lld\\n" : "{name}=%llu\\n", (long long){name});'
        for name in constants
    ]
    for struct, fields in structs.items():
        lines.append(f'printf("{struct}=%zu\\n", sizeof({struct}));')
        for field in fields:
            place = f"offsetof({struct}, {field}), sizeof((({struct}*)0)->{field})"
            lines.append(f'printf("{struct}.{field}=%zu %zu\\n", {place});')
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(folder, "measure.c"), Path(folder, "measure")
        source.write_text("\n".join(["#include <stdio.h>", "int main(void) {", *lines, "}"]))
        compiler = shlex.split(os.environ.get("CC") or "cc")
        output(*compiler, "-include", header, source, "-o", program)
        return dict(line.split("=") for line in output(program).splitlines())


def output(*command):
    return subprocess.check_output(command, text=True, env=os.environ | {"LC_ALL": "C"})
