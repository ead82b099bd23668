"""Building the tests' own CMake projects."""

import subprocess


def build(source, folder, *flags):
    """Configure `folder` if it is new, and bring it up to date."""
    steps = [["cmake", "--build", folder, "--parallel", "2"]]
    if not (folder / "build.ninja").exists():
        steps.insert(0, ["cmake", "-GNinja", "-S", source, "-B", folder, *flags])
    for step in steps:
        result = subprocess.run(step, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
