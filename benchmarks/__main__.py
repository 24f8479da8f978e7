"""Each benchmark is a module of this package with `measure_cases() -> Iterable[Case]`."""

import argparse
import contextlib
import importlib
import json
import sys

from tabulate import tabulate

BENCHMARK_NAMES = (
    "overhead",
    "input",
    "train",
    "head",
    "infer",
    "score",
    "compare",
    "index",
    "intervals",
    "seeds",
    "dealt",
    "scale",
    "study",
    "accuracy",
    "workers",
    "gpu",
    "gpu_recipes",
)


def main() -> None:
    """Run the benchmark named on the command line, and print its cases as a table or JSON."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("name", choices=BENCHMARK_NAMES)
    parser.add_argument("--json", action="store_true", help="print only JSON")
    arguments = parser.parse_args()
    with contextlib.redirect_stdout(sys.stderr):
        benchmark = importlib.import_module(f"benchmarks.{arguments.name}")
        cases = []
        for case in benchmark.measure_cases():
            cases.append(summary := case.summarize_results())
            print("{name}: {ours:.4g} against {peer:.4g} {unit}. {note}".format(**summary))
    if arguments.json:
        print(json.dumps({"cases": cases}, indent=2))
    else:
        columns = ("name", "ours", "peer", "unit", "ratio", "target", "note")
        print(tabulate([[case[key] for key in columns] for case in cases], columns, floatfmt=".3g"))


if __name__ == "__main__":
    main()
