"""Finds the modules and installed packages that plug-ins depend on.

`sys.modules` misses an import in a branch that has not run yet, and static analysis misses
`importlib.import_module(name)`. So this starts from the loaded modules and parses them for further
imports.
"""

import ast
import contextlib
import hashlib
import importlib.util
import re
import sys
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path

from nexus_bench.harness.preflight.results import CodeDependencies
from nexus_bench.techniques.plugin import Plugin, find_import_root, is_user_file
from nexus_bench.workloads.file_digest import compute_file_digest

# Every record key already covers these.
_EXCLUDED_PACKAGES = {"nexus", "nexus_bench", "torch", "_remote_module_non_scriptable"}


def find_code_dependencies(plugins: Iterable[Plugin]) -> CodeDependencies:
    """Return the dependencies of `plugins` and of every other loaded user module."""
    plugin_packages = {plugin.import_module().__name__.partition(".")[0] for plugin in plugins}
    queue = [
        *_iter_loaded_user_files(),
        *(file for plugin in plugins if (file := plugin.get_file())),
    ]
    modules: dict[Path, str] = {}
    packages: dict[str, str] = {}
    while queue:
        if (file := queue.pop().resolve()) in modules:
            continue
        modules[file] = compute_file_digest(file)
        for name in _iter_imported_names(file):
            package = name.partition(".")[0]
            module_files = (
                []
                if package in _EXCLUDED_PACKAGES or package in packages
                else list(_iter_module_files(name))
            )
            queue += [path for path in module_files if is_user_file(str(path))]
            if (
                module_files
                and not is_user_file(str(module_files[0]))
                and package not in sys.stdlib_module_names
            ):
                packages[package] = _hash_installation(package)
    for package in plugin_packages - _EXCLUDED_PACKAGES:
        if (files := list(_iter_module_files(package))) and not is_user_file(str(files[0])):
            packages[package] = _hash_installation(package) + _hash_package_sources(files[0])
    return CodeDependencies(modules, packages)


def _iter_loaded_user_files() -> Iterator[Path]:
    for name, module in list(sys.modules.items()):
        # Read `__dict__`, because `getattr` makes a lazy module run its imports.
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or name.partition(".")[0] in _EXCLUDED_PACKAGES:
            continue
        if is_user_file(file) and Path(file).is_file():
            yield Path(file)


def _iter_imported_names(file: Path) -> Iterator[str]:
    """Yield each dotted name that `file` may import. Some are attributes, which have no file."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # an extension module, or a file that never runs
        return
    package = file.relative_to(find_import_root(file)[0]).parts[:-1]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = package[: len(package) + 1 - node.level] if node.level else ()
            start = [*parent, *filter(None, [node.module])]
            yield from (".".join([*start, alias.name]) for alias in node.names)


def _iter_module_files(name: str) -> Iterator[Path]:
    """Yield the files of the module `name` and of its parent packages, without importing them."""
    package, *parts = name.split(".")
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return
    if spec and spec.origin and spec.has_location:
        yield Path(spec.origin)
    directories = list(map(Path, (spec and spec.submodule_search_locations) or ()))
    for part in parts:
        candidates = (
            f / file for f in directories for file in (f"{part}.py", f"{part}/__init__.py")
        )
        yield from filter(Path.is_file, candidates)
        directories = [directory / part for directory in directories]


def _hash_installation(package: str) -> str:
    """Hash the versions and the RECORD of `package`, which distinguishes builds of one version."""
    named = list(metadata.distributions(name=package))
    distributions = named or map(
        metadata.distribution, metadata.packages_distributions().get(package, ())
    )
    entries = []
    for distribution in distributions:
        record_lines = (distribution.read_text("RECORD") or "").splitlines()
        entries += [
            distribution.version,
            *(line for line in record_lines if line.startswith(package)),
        ]
        for requirement in distribution.requires or ():
            with contextlib.suppress(metadata.PackageNotFoundError):
                if "extra" not in requirement:
                    entries.append(metadata.version(re.split(r"[^\w.-]", requirement)[0]))
    return hashlib.sha256("\n".join(entries).encode()).hexdigest()


def _hash_package_sources(module: Path) -> str:
    """Hash the source files of an installed module, since users may edit them in place."""
    files = sorted(module.parent.rglob("*.py")) if module.stem == "__init__" else [module]
    return hashlib.sha256("".join(map(compute_file_digest, files)).encode()).hexdigest()
