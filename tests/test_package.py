"""The built wheel."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_built_wheel_runs_outside_the_checkout_without_torch(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT], check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall("site")
    assert Path("site/facenym/__init__.pyi").is_file()  # lazy_loader reads the exports from it
    Path("site/torch.py").write_text("raise ImportError('training only')")
    code = "import facenym.cli.app as app; print(app.__file__); app.main()"
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    stdout = subprocess.check_output([sys.executable, "-c", code, "demo"], env=environment, text=True)
    assert stdout.startswith(str(tmp_path / "site"))
    assert "alice, given to newsroom" in stdout
