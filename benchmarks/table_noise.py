"""This prints how far a table's own times scatter, which no prediction can beat on average.

python -m benchmarks.table_noise FOLDER

A GEMM of 2 to 16 rows fills one row of tiles, so those of one n and k do the same work. Each is predicted by the median
of the others. With more rows, the tables have only two GEMMs to each tile of 16, which are set beside each other.
The FP8 tables are too sparse for that, so the B200's is set beside the B300's, whose SMs and memory are
alike.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd


def scatter(rows: pd.DataFrame) -> float:
    """Return the mean error of predicting each GEMM of a few rows from the others of its n and k."""
    groups = (times.to_numpy() for _, times in rows[rows["m"].between(2, 16)].groupby(["n", "k"])["time_us"])
    misses = [np.median(np.delete(times, row)) / times[row] - 1 for times in groups for row in range(len(times))]
    return float(np.mean(np.abs(misses)))


def scatter_of_pairs(rows: pd.DataFrame) -> float:
    """Return one time's share of the mean difference between GEMMs of the fewest and the most rows in a tile of 16."""
    logs = np.log(rows.pivot_table("time_us", ["n", "k"], "m"))
    steps = [(logs[m + 15] - logs[m]).dropna() for m in range(17, 128, 16)]
    return float(np.mean([(each - each.median()).abs().mean() for each in steps]) / np.sqrt(2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    for file in sorted(folder.glob("*_aiconfigurator.csv")):
        rows = pd.read_csv(file)
        print(f"{file.name}: {scatter(rows):.1%} up to 16 rows, and {scatter_of_pairs(rows):.1%} from 17 to 128")
    table = pd.read_csv(folder / "gemm_low_precision.csv.gz")
    times = table.pivot_table("time_us", ["dtype", "m", "n", "k"], "device").loc["fp8", ["b200", "b300"]].dropna()
    ratios = times["b300"] / times["b200"]
    misses = (ratios / ratios.median() - 1).abs()
    print(f"{len(ratios)} FP8 GEMMs of the B200, from the B300's times and their median ratio: {misses.mean():.1%}")


if __name__ == "__main__":
    main()
