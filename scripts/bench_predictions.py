"""Compares speed-ups predicted from one recorded run with real reruns, on the simulator. About 35 minutes."""

import argparse
import statistics
import tempfile
from pathlib import Path

from benchmarking import GPUFLOW, SIMULATOR, header, loader_workload, output_of, row, seconds_of, standard_error

from gpuflow.advice.advise import advise
from gpuflow.advice.questions import what_if

LASTING = {"persistent_workers": True}
PAIRS = {
    "io_bound": [{"num_workers": count} for count in (1, 2, 4, 8)],
    "io_bound_uneven": [*({"num_workers": count} for count in (0, 2, 4)), {"num_workers": 4, "prefetch_factor": 8}],
    "cpu_bound": [{"num_workers": count} for count in (1, 2, 4)],
    "cpu_bound_light": [{"num_workers": count} for count in (0, 2, 6)],
    "mixed": [{"num_workers": count} for count in (0, 2, 3, 6)],
    "mixed_even": [{"num_workers": count} for count in (3, 4, 8)],
    "mixed_short_epochs": [LASTING, {"num_workers": 3}, {"num_workers": 2, **LASTING}, {"num_workers": 4, **LASTING}],
    "numpy_images": [{"num_workers": 1}, {"num_workers": 2}, {"num_workers": 2, "pin_memory": True}],
    "remote_text": [{"num_workers": count} for count in (1, 4, 8)],
    "rare_slow_files": [{"prefetch_factor": 16}, {"in_order": False}, {"num_workers": 4}],
    "zipped_loaders": [{"num_workers": count} for count in (2, 4)],
}
FEWEST_ROUNDS, MOST_ROUNDS = 3, 9
SETTLED_STANDARD_ERROR = 0.025


def predictions(name: str, choices: list[dict[str, int | bool]]) -> list[float]:
    """From one recorded run. A refusal to predict counts as an error of 100%."""
    with tempfile.TemporaryDirectory() as folder:
        output_of(*SIMULATOR, *GPUFLOW, "run", "-o", folder, "--", *loader_workload(name, {}))
        analysis = advise(Path(folder))
        return [what_if(analysis, settings).predicted_speedup or 0.0 for settings in choices]


def measurements(name: str, choices: list[dict[str, int | bool]]) -> list[float]:
    """Against a run as written just before, since the machine's speed drifts."""
    as_written = seconds_of(name, {})
    return [as_written / seconds_of(name, settings) for settings in choices]


def is_settled(measured_rounds: list[list[float]]) -> bool:
    """Looks at the reruns alone, so that stopping cannot favour the predictions."""
    return len(measured_rounds) >= FEWEST_ROUNDS and all(
        standard_error(gains) <= SETTLED_STANDARD_ERROR * statistics.mean(gains) for gains in zip(*measured_rounds)
    )


def with_spread(gains: tuple[float, ...]) -> str:
    return f"{statistics.median(gains):.2f}x ({min(gains):.2f} to {max(gains):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PAIRS, default=list(PAIRS), metavar="WORKLOAD")
    chosen = {name: PAIRS[name] for name in parser.parse_args().only}
    errors, single_errors = [], []
    header("Workload", "Setting", "Rounds", "Predicted", "Measured", "Error")
    for name, choices in chosen.items():
        predicted_rounds, measured_rounds = [], []
        while len(measured_rounds) < MOST_ROUNDS and not is_settled(measured_rounds):
            predicted_rounds.append(predictions(name, choices))
            measured_rounds.append(measurements(name, choices))
        for settings, singles, reruns in zip(choices, zip(*predicted_rounds), zip(*measured_rounds)):
            measured = statistics.median(reruns)
            errors.append(abs(statistics.median(singles) / measured - 1))
            single_errors += [abs(single / measured - 1) for single in singles]
            described = ", ".join(f"{key}={value}" for key, value in settings.items())
            row(name, described, len(reruns), with_spread(singles), with_spread(reruns), f"{errors[-1]:.1%}")
    print()
    for label, values in (("pairs", errors), ("predictions taken singly", single_errors)):
        print(f"{len(values)} {label}: median error {statistics.median(values):.1%}, worst {max(values):.1%}")


if __name__ == "__main__":
    main()
