"""Programs that some tests need, and that a machine may lack."""

import os
import shutil
from pathlib import Path

import pytest


def need(program):
    """A name or a path. Without it the test is skipped, except in CI, where nothing may go untested."""
    if not (found := shutil.which(program)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"this needs {Path(program).name}")
    return found
