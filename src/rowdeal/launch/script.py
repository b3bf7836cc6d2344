"""The code that workers run: a file's text or a function, and the modules beside it."""

import ast
import contextlib
import importlib.util
import inspect
import linecache
import numbers
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

MAX_SHIPPED_BYTES = 64 << 20


@dataclass(frozen=True)
class Script:
    """`code` is read once, so that edits during a run do not reach a restarted worker."""

    code: str | Callable[..., Any]
    #: For tracebacks and `sys.argv[0]`.
    name: str
    args: Sequence[Any]

    def run(self, file: str | None) -> Any:
        """Run as this process's `__main__`. `file` is where its children can read the code."""
        main = sys.modules["__main__"] = ModuleType("__main__")
        sys.argv = [self.name, *map(str, self.args)]
        if callable(self.code):
            return self.code(*self.args) if _accepts(self.code, self.args) else self.code()
        if file:
            main.__file__ = file
        linecache.cache[self.name] = (len(self.code), None, self.code.splitlines(True), self.name)
        exec(compile(self.code, self.name, "exec", dont_inherit=True), main.__dict__)
        return None


def read_script(script: Any, args: Sequence[Any] | None) -> tuple[Script, Path, str | None]:
    """The script, the folder whose modules it may import, and its file's name there, if any."""
    if isinstance(args, str | bytes) or not isinstance(args, Sequence | None):
        raise TypeError('args must be a list, such as ["--lr", "0.1"]')
    args = list(args or ())
    if isinstance(script, str | os.PathLike):
        path = Path(script).expanduser()
        if not path.is_file():
            raise FileNotFoundError(f"there is no script file at {str(path.absolute())!r}")
        code: str | bytes = path.read_bytes()
    elif hasattr(script, "read"):
        code, path = script.read(), Path(str(getattr(script, "name", "")))
    elif callable(script):
        name = getattr(script, "__name__", type(script).__name__)
        if not (_accepts(script, args) or _accepts(script, ())):
            raise TypeError(
                f"{name}{inspect.signature(script)} cannot be called with the {len(args)} args "
                "given; a function finds its data in rowdeal.get_context().inputs"
            )
        return Script(script, name, args), _folder_of(script), None
    else:
        kind = type(script).__name__
        raise TypeError(f"script must be a path, an open file or a function, not a {kind}")

    for arg in args:
        if not isinstance(arg, str | os.PathLike | numbers.Number):
            kind = type(arg).__name__
            raise TypeError(f"args are text or numbers; pass a {kind} in inputs instead")
    on_disk = path.is_file()
    path = path.resolve()
    name = str(path) if on_disk else "<script>"
    text = importlib.util.decode_source(code) if isinstance(code, bytes) else code
    text = text.removeprefix("\ufeff")
    if not text.strip():
        raise ValueError(f"the script {name} is empty, or its file was already read to the end")
    compile(text, name, "exec", dont_inherit=True)  # a syntax error needs no workers to find it
    found = Script(text, name, args)
    return (found, path.parent, path.name) if on_disk else (found, Path.cwd(), None)


def _accepts(function: Callable[..., Any], args: Sequence[Any]) -> bool:
    try:
        inspect.signature(function).bind(*args)
    except TypeError:
        return False
    return True


def home_module(function: Any) -> ModuleType | None:
    """The module that defines a function, or the function inside a partial."""
    return sys.modules.get(getattr(getattr(function, "func", function), "__module__", ""))


def _folder_of(function: Callable[..., Any]) -> Path:
    """The folder from which the function's module was imported; a notebook's is the current."""
    module = home_module(function)
    file = getattr(module, "__file__", None)
    if module is None or file is None:
        return Path.cwd()
    path = Path(file).absolute()
    name = module.__spec__.name if module.__spec__ else ""
    depth = name.count(".") + (path.stem == "__init__")
    folder = path.parents[min(depth, len(path.parents) - 1)]
    return Path.cwd() if folder.name in ("site-packages", "dist-packages") else folder


def sibling_files(script: Script, folder: Path, file: str | None) -> dict[str, bytes]:
    """The Python files to send to other machines, by their paths under `folder`.

    These are the folder's modules and packages. A folder with no `__init__.py` may be a vast one
    of data, so it is entered only if something imports it.
    """
    wanted = {name.partition(".")[0] for name in sys.modules}
    if isinstance(script.code, str):
        wanted |= _imports(script.code)
    folders = {path.name: path for path in folder.iterdir() if os.path.isdir(path)}
    wanted |= {name for name, path in folders.items() if os.path.isfile(path / "__init__.py")}
    files, size = {}, 0
    pending = list(folder.glob("*.py"))
    while True:
        for name in wanted & folders.keys():
            pending += _modules_under(folders.pop(name))
        if not pending:
            break
        path = pending.pop()
        with contextlib.suppress(OSError):  # a dangling link, or another user's file
            size += path.stat().st_size
            if size <= MAX_SHIPPED_BYTES:
                code = files[str(path.relative_to(folder))] = path.read_bytes()
                wanted |= _imports(code) if folders else set()
        if size > MAX_SHIPPED_BYTES:
            raise ValueError(
                f"the Python files in {folder} exceed {MAX_SHIPPED_BYTES >> 20} MiB, which is "
                "too much to send to the cluster: move the script to a folder of its own"
            )
    if file and isinstance(script.code, str):
        files.setdefault(file, script.code.encode())  # its name need not end in .py
    return files


def _modules_under(package: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(package, followlinks=True):
        folders[:] = [name for name in folders if name.isidentifier()]
        yield from (Path(parent, name) for name in names if name.endswith(".py"))


def _imports(code: str | bytes) -> set[str]:
    """The top-level names that the code imports."""
    names = []
    with contextlib.suppress(SyntaxError, ValueError):  # matters only if it is imported
        for node in ast.walk(ast.parse(code)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.module:
                names.append(node.module)
    return {name.partition(".")[0] for name in names}
