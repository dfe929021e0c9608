"""Finds the native functions that receive file paths, which raise no audit event."""

import re
import sys
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader, SourceFileLoader
from types import ModuleType
from typing import Any

# Readers that the fork server may have imported, or that no extension module exports by name.
_READERS_BY_MODULE = {
    "os.path": "expanduser",  # pyarrow passes every path through it
    "safetensors": "safe_open",
    "safetensors.numpy": "safe_open",
    "safetensors.torch": "safe_open",
    "tokenizers": "Tokenizer.from_file",
    "torch": "from_file",
    "torchvision.io": "read_file",
    "torchvision.io.image": "read_file",
}
_READER_NAME = re.compile(r"(?<!th)read|load(?!s)|open|file", re.IGNORECASE)

ReaderCallback = Callable[[Any, str], None]  # takes a module or class, and an attribute's name


def watch_native_readers(callback: ReaderCallback) -> None:
    """Call `callback` for each native reader, of the modules imported so far and of later ones."""
    for name in _READERS_BY_MODULE.keys() & sys.modules.keys():
        _report_listed_reader(name, sys.modules[name], callback)
    for loader in (ExtensionFileLoader, SourceFileLoader):
        _watch_loader(loader, callback)


def _watch_loader(loader: Any, callback: ReaderCallback) -> None:
    execute = loader.exec_module

    def exec_module(self: Any, module: ModuleType) -> None:
        execute(self, module)
        if self.name in _READERS_BY_MODULE:
            _report_listed_reader(self.name, module, callback)
        elif loader is ExtensionFileLoader and self.name not in sys.stdlib_module_names:
            for name, value in list(vars(module).items()):
                if callable(value) and not isinstance(value, type) and _READER_NAME.search(name):
                    callback(module, name)

    loader.exec_module = exec_module


def _report_listed_reader(module_name: str, module: ModuleType, callback: ReaderCallback) -> None:
    class_name, _, name = _READERS_BY_MODULE[module_name].rpartition(".")
    owner = getattr(module, class_name, None) if class_name else module
    if hasattr(owner, name):  # another version of the package may lack it
        callback(owner, name)
