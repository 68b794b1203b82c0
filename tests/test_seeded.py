"""A change to the code's shape leaves its maths alone."""

import json

import pytest

import seeded


@pytest.mark.parametrize("case", seeded.CASES)
def test_losses_and_outputs_are_as_recorded(case):
    expected, found = json.loads(seeded.RECORD.read_text())[case], seeded.run(case)[1]
    assert found["experts"] == expected["experts"]
    for name in "losses", "latent", "reconstruction":
        assert found[name] == pytest.approx(expected[name], rel=1e-2, abs=1e-2), name
