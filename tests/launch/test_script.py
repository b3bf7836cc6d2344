import io

import numpy as np
import pytest

import rowdeal
from launching import write
from rowdeal.launch import script as scripts


def test_there_is_no_context_outside_a_launch():
    with pytest.raises(RuntimeError, match=r"only in a script that rowdeal\.run_script started"):
        rowdeal.get_context()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"script": "missing.py"}, FileNotFoundError, r"no script file at '/.*missing\.py'"),
        ({"script": "."}, FileNotFoundError, "no script file"),
        ({"script": 3}, TypeError, "script must be a path, an open file or a function"),
        ({"script": io.StringIO("def (")}, SyntaxError, "line 1"),
        ({"script": io.BytesIO()}, ValueError, "already read to the end"),
        ({"script": lambda data: None}, TypeError, r"get_context\(\)\.inputs"),
        ({"script": io.StringIO("pass"), "args": [{}]}, TypeError, "pass a dict in inputs"),
        ({"args": "--lr 0.1"}, TypeError, "args must be a list"),
        ({"inputs": np.ones(3)}, TypeError, "inputs must be a dict or a list"),
        ({"n_workers": 0}, ValueError, "n_workers must be at least 1"),
        ({"retries": -1}, ValueError, "retries must be at least 0"),
        ({"gpus_per_worker": "all"}, TypeError, "gpus_per_worker must be"),
        ({"backend": "mpi"}, ValueError, 'backend must be "local" or "ray"'),
    ],
)
def test_bad_arguments_start_nothing(arguments, error, message):
    with pytest.raises(error, match=message):
        rowdeal.run_script(**({"script": lambda: None} | arguments))


def test_modules_and_packages_are_shipped_but_not_data_or_environments(tmp_path):
    shipped = {
        "train": "import models.linear",
        "broken.py": "def (",
        "models/linear.py": "def f():\n    from layers.deep import dense",
        "layers/deep/dense.py": "",
        "plugins/__init__.py": "",
    }
    left = ["images/tool.py", ".venv/lib/x.py", "models/weights.bin", "models/.old/linear.py"]
    for name, text in (shipped | dict.fromkeys(left, "")).items():
        write(tmp_path, name, text)
    (tmp_path / "dangling.py").symlink_to("nowhere")
    files = scripts.sibling_files(*scripts.read_script(tmp_path / "train", None))
    assert files == {name: text.encode() for name, text in shipped.items()}


def test_too_much_code_to_ship_is_refused(tmp_path):
    with open(tmp_path / "generated.py", "w") as file:
        file.truncate(scripts.MAX_SHIPPED_BYTES + 1)
    found = scripts.read_script(write(tmp_path, "train.py", "pass"), None)
    with pytest.raises(ValueError, match="exceed 64 MiB"):
        scripts.sibling_files(*found)
