"""The package works outside the checkout, with only its declared dependencies."""

import os
import shutil
import subprocess
import sys
import venv

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.utils.manual import read_snippets
from tests.utils.processes import DATA_DIRECTORY, ROOT, SINGLE_CORE_ENV

EXAMPLE_DATA = {"pad_emotion": "emobank_text.csv.gz", "nilm": "ukdale_house2_2013-09_30s.csv.gz"}


@pytest.mark.integration
def test_wheel_and_git_installs_run_the_readme_and_the_examples(tmp_path):
    """Both share one environment, because installing torch takes minutes."""
    excluded_names = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
    environment = {
        name: value
        for name, value in (os.environ | SINGLE_CORE_ENV).items()
        if name not in excluded_names
    }

    def run_command(*command):
        process = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert process.returncode == 0, process.stderr[-3000:]
        return process.stdout

    run_command(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    venv.create(tmp_path / "env", with_pip=True)
    python = tmp_path / "env" / "bin" / "python"
    install = [python, "-m", "pip", "install", "--no-compile", "-c", ROOT / "requirements-dev.txt"]
    for source, url in {"wheel": wheel.as_uri(), "git": f"git+{ROOT.as_uri()}"}.items():
        run_command(*install, f"torchmetrics-pad[tensorboard] @ {url}")
        snippets, outputs = zip(*read_snippets(ROOT / "README.md"), strict=True)
        assert outputs[-1]
        assert run_command(python, "-c", "\n".join(snippets)).endswith(outputs[-1])
        for example, file_name in EXAMPLE_DATA.items():
            data_option = ["--data", DATA_DIRECTORY / file_name] if DATA_DIRECTORY.is_dir() else []
            script = f"examples/{example}.py"
            log_directory = tmp_path / source / example
            run_command(python, script, "--epochs", "1", "--logs", log_directory, *data_option)
            (run_directory,) = log_directory.glob("*/version_0")
            events = EventAccumulator(str(run_directory)).Reload()
            assert events.Scalars("test/mae")[-1].value > 0
        run_command(python, "-m", "pip", "uninstall", "--yes", "torchmetrics-pad")
    shutil.rmtree(tmp_path / "env")  # It takes several GB, and pytest keeps recent directories.
