"""`./run benchmarks NAME [--json]` prints what `measure` of the module of that name returns."""

import argparse
import importlib
import json
import os
import pkgutil
import tempfile
from pathlib import Path

NAMES = sorted(
    module.name.removeprefix("bench_").replace("_", "-")
    for module in pkgutil.iter_modules([str(Path(__file__).parent)])
    if module.name.startswith("bench_")
)


def show(value, indent=""):
    for key, item in value.items():
        if isinstance(item, dict):
            print(f"{indent}{key}:")
            show(item, indent + "  ")
        elif isinstance(item, list) and item and isinstance(item[0], dict):
            print(f"{indent}{key}:")
            for row in item:
                print(f"{indent}  " + ", ".join(f"{name} {cell}" for name, cell in row.items()))
        else:
            print(f"{indent}{key}: {item}")


def main():
    parser = argparse.ArgumentParser(
        "./run benchmarks", description="Run one alone on the machine."
    )
    parser.add_argument("name", choices=NAMES)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--only", metavar="PART", help="run one part, where it has several")
    parser.add_argument("--data", metavar="FOLDER", type=Path, help="XQuAD, for documents")
    options = parser.parse_args()
    if options.data and options.name != "documents":
        parser.error("only the documents benchmark takes --data")
    data = {"data": options.data} if options.data else {}
    module = importlib.import_module(f"tests.benchmarks.bench_{options.name.replace('-', '_')}")
    with tempfile.TemporaryDirectory(prefix="fitroom-benchmark-") as folder:
        os.environ["FITROOM_HOME"] = str(Path(folder) / "home")
        os.environ["FITROOM_CHECK_ANSWERS"] = "0"  # Stand-ins and simulated cards write noise.
        results = module.measure(Path(folder), options.only, **data)
    print(json.dumps(results)) if options.json else show(results)


main()
