"""Compares speed-ups predicted from one recorded run with real reruns, on the simulator. About 20 minutes."""

import argparse
import statistics
import tempfile
from pathlib import Path

from benchmarking import GPUFLOW, SIMULATOR, header, loader_workload, median_seconds, output_of, row

from gpuflow.analysis.analyse import analyse
from gpuflow.analysis.whatif import what_if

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
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PAIRS, default=list(PAIRS), metavar="WORKLOAD")
    chosen = {name: PAIRS[name] for name in parser.parse_args().only}
    errors = []
    header("Workload", "Setting", "Predicted", "Measured", "Error")
    for name, settings_to_try in chosen.items():
        with tempfile.TemporaryDirectory() as folder:
            output_of(*SIMULATOR, *GPUFLOW, "run", "-o", folder, "--", *loader_workload(name, {}))
            analysis = analyse(Path(folder))
            as_written, *reruns = median_seconds(name, [{}, *settings_to_try])
            for settings, rerun in zip(settings_to_try, reruns):
                predicted, measured = what_if(analysis, settings).predicted_speedup, as_written / rerun
                errors.append(abs((predicted or 0) / measured - 1))
                described = ", ".join(f"{key}={value}" for key, value in settings.items())
                row(
                    name,
                    described,
                    f"{predicted:.2f}x" if predicted else "none",
                    f"{measured:.2f}x",
                    f"{errors[-1]:.1%}",
                )
    print(f"\n{len(errors)} pairs: median error {statistics.median(errors):.1%}, worst {max(errors):.1%}")


if __name__ == "__main__":
    main()
