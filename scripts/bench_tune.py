"""Compares what `gpuflow tune` chooses with a full grid search, on the simulator. About 8 minutes."""

import json

from benchmarking import GPUFLOW, SIMULATOR, header, loader_workload, median_seconds, output_of, row, seconds_of

WORKERS = (1, 2, 3, 4, 6, 8)
# Persistence cannot matter to a single epoch, so only the workload with several has it in its grid.
GRIDS = {
    "io_bound": [{"num_workers": count, "prefetch_factor": depth} for count in WORKERS for depth in (2, 8)],
    "cpu_bound": [{"num_workers": count, "prefetch_factor": depth} for count in WORKERS for depth in (2, 8)],
    "mixed_short_epochs": [
        {"num_workers": count, "persistent_workers": keep} for count in WORKERS for keep in (False, True)
    ],
}


def main() -> None:
    header("Workload", "Trials", "Tune's choice", "Its time", f"Best of {len(WORKERS) * 2} in the grid", "Gap")
    for name, grid in GRIDS.items():
        tuning = json.loads(
            output_of(*SIMULATOR, *GPUFLOW, "tune", "--yes", "--json", "--", *loader_workload(name, {}))
        )
        # The least of many noisy times is too low, so the winner is timed afresh.
        winner = min(grid, key=lambda settings: seconds_of(name, settings))
        best, chosen = median_seconds(name, [winner, tuning["settings"]])
        choice = ", ".join(f"{key}={value}" for key, value in tuning["settings"].items())
        row(name, len(tuning["trials"]), choice, f"{chosen:.2f} s", f"{best:.2f} s", f"{chosen / best - 1:+.1%}")


if __name__ == "__main__":
    main()
