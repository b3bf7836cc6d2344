import re
import subprocess
import sys
from pathlib import Path

import pytest

from launching import skip_without

EXAMPLE = Path(__file__).parents[2] / "examples" / "why_shuffle.py"


@pytest.mark.slow
def test_only_the_full_shuffle_learns_from_sorted_digits(tmp_path):
    skip_without("mlxtend")
    command = [sys.executable, EXAMPLE, "--epochs=1", "--plot=shuffle.png"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    unshuffled, buffer, window, full = map(float, re.findall(r"([\d.]+)%", done.stdout))
    assert unshuffled < 30 and max(buffer, window) < 70 and full > 85
    assert [file.name for file in tmp_path.iterdir()] == ["shuffle.png"]
