"""The README's example runs."""

import re

from reference import run_code_blocks


def test_readme_example_recovers_the_true_rate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rate = run_code_blocks("README.md")["idata"].posterior["rate"]
    assert abs(rate.mean() - 0.3) < 4 * rate.std() < 0.03
    assert re.search(r"All \d+ checks passed", (tmp_path / "report.html").read_text())
