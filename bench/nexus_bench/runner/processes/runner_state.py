"""The runner's process state, which can change during the life of the fork server."""

import os
import sys
from pathlib import Path
from typing import NamedTuple


class RunnerState(NamedTuple):
    """What a worker must inherit from the runner, as a newly started process would."""

    changed_variables: dict[str, str | None]  # None for a variable that was removed
    working_directory: Path
    import_paths: list[str]

    def apply(self) -> None:
        """Give this process the state."""
        for name, value in self.changed_variables.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        os.chdir(self.working_directory)
        sys.path[:] = dict.fromkeys([*self.import_paths, *sys.path])
