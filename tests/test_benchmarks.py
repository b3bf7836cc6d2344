import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_cases_run_at_a_tiny_scale_and_their_results_merge_into_the_page(tmp_path):
    def run(*args):
        env = os.environ | {"ROWDEAL_BENCH_FOLDER": str(tmp_path)}
        command = [sys.executable, "-m", *args, "--json", tmp_path / "results.json"]
        return subprocess.check_output(command, cwd=Path(__file__).parents[1], env=env, text=True)

    earlier = {"clicks:earlier": {"results": [], "skipped": "no torch", "scale": 1}}
    (tmp_path / "results.json").write_text(json.dumps(earlier))
    page = tmp_path / "benchmarks.md"
    page.write_text("above\n<!-- results start -->\nstale\n<!-- results end -->\nbelow\n")

    printed = run("benchmarks", "shapes:numpy_h*", "--scale", "0.001")
    run("benchmarks.report", "--docs", tmp_path)

    records = json.loads((tmp_path / "results.json").read_text())
    assert list(records) == ["clicks:earlier", "shapes:numpy_hashes", "shapes:numpy_heavy_tail"]
    (result,) = records["shapes:numpy_hashes"]["results"]
    assert result["ours"] > 0 and result["baseline"] > 0
    text = page.read_text()
    assert text.startswith("above\n") and text.endswith("\nbelow\n") and "stale" not in text
    assert result["what"] in printed and f"| {result['what']} |" in text
