"""The examples run as a user would start them."""

import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(example, folder):
    done = subprocess.run([sys.executable, EXAMPLES / example], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_demo_shows_the_kernels_and_matches_onnxruntime(tmp_path):
    output = run("demo.py", tmp_path)
    assert "conv" in output
    assert "onnxruntime" in output


def test_classify_recognises_the_photograph_in_both_precisions(tmp_path):
    lines = run("classify.py", tmp_path).splitlines()
    assert [line.split()[:2] for line in lines] == [["float32:", "espresso"], ["float16:", "espresso"]]
