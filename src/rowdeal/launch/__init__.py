"""Run a script on several workers, with its data."""

from rowdeal.launch.context import Context, get_context
from rowdeal.launch.failure import WorkerError
from rowdeal.launch.run import run_script

__all__ = ["Context", "WorkerError", "get_context", "run_script"]
