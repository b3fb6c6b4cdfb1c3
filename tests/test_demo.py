import subprocess
import sys

from matplotlib.image import imread


def test_the_demo_calibrates_the_network_outside_the_checkout(tmp_path):
    command = [sys.executable, "-m", "pylla", "demo"]
    output = subprocess.run(
        command, cwd=tmp_path, check=True, capture_output=True, text=True
    ).stdout
    plain, valla = (
        [float(cell) for cell in line.split()[2:]]
        for line in output.splitlines()
        if line.startswith(("plain network", "VaLLA"))
    )
    assert valla[0] < 0.9 * plain[0]
    assert valla[1] < plain[1]
    assert imread(tmp_path / "pylla-demo.png").std() > 0
