"""Runs the other files of this folder in a network namespace that has only loopback.

Left to their defaults, hf_xet and ollama both call their makers.
"""

import pytest

from tests.support import confined


@pytest.mark.timeout(600)
@confined.each_file(__file__)
def test_real_client(file, tmp_path):
    confined.run_file(file, tmp_path)
