import os
from pathlib import Path

import pytest

from conformance.execution.executor import CaseExecutor
from conformance.models.variants import limit_hub_timeout
from conformance.targets import TargetSpec, open_target

limit_hub_timeout()


@pytest.fixture(scope="session")
def case_executor():
    """The WGSL executor and the references, in the test process."""
    return CaseExecutor(open_target(TargetSpec()))


@pytest.fixture(scope="session")
def ort_op_cases():
    if "ORT_OP_CASES" not in os.environ:
        pytest.skip("set ORT_OP_CASES to a copy of ONNX Runtime's js/web/test/data/ops")
    return Path(os.environ["ORT_OP_CASES"])
