"""One small model for each way in which tools that transform ONNX go wrong."""

import pytest

from support import cases, judge, kit


@pytest.mark.parametrize("case", kit.collect(cases), ids=lambda case: case.name)
def test_case(case):
    judge.check(case)
