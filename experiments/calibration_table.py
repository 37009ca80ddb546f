"""Prints the manual's table of size and power, from the results of `jaxel run configs/calibration`.

Usage: python experiments/calibration_table.py RESULTS
"""

import sys
import tomllib
from pathlib import Path

import jaxel

CONFIGS = Path(__file__).parents[1] / "configs" / "calibration"
ORDER = "means shapes regressions clusters joint glms instruments overidentification quantiles"
STANDARD = {
    "student": "t or Hotelling",
    "weighted_student": "linearised t",
    "welch": "Welch",
    "wilson": "Wilson",
    "pearson": "Pearson's χ²",
    "sign": "sign",
    "log_variance": "Wald, log scale",
    "normal_theory": "normal theory",
    "correlation_t": "t",
    "classical": "classical F",
    "bell_mccaffrey": "Bell-McCaffrey",
    "cluster_f": "CR1 F",
    "glm_wald": "model's Wald",
    "anderson_rubin": "Anderson-Rubin",
    "two_stage": "2SLS t",
    "sargan": "Sargan",
    "rank_score": "rank score",
    "greenwood": "Greenwood",
}


def main(results: Path) -> None:
    print("| design | size: default | χ² | standard | power: default | standard | the standard test |")
    print("| --- " * 7 + "|")
    for name in ORDER.split():
        summary = jaxel.load(results / name).summary
        percent = 100 * summary.set_index(["case", "data.effect", "analysis"])["value"]
        for case in tomllib.loads((CONFIGS / f"{name}.toml").read_text("utf-8"))["grid"]["case"]:
            rates = percent[case["name"]]
            cells = [f"{rates[0, test]:.1f}" for test in ("auto", "chi2", "standard")]
            cells += [f"{rates[1, test]:.0f}" for test in ("auto", "standard")]
            standard = STANDARD[case["analysis"]["standard"]["function"].removeprefix("standard:")]
            print(f"| {case['name']} | {' | '.join(cells)} | {standard} |")
        print(f"{name}: at most {summary['failures'].max()} failures in a cell", file=sys.stderr)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
