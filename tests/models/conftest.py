import pytest
from small_models import FAULTY_TARGET

import conformance


@pytest.fixture
def check_with_faults(monkeypatch, tmp_path):
    """Checks a model on `faulty_backend`, and writes the report to `tmp_path / "out"`."""

    def check_model(faults, path, **options):
        monkeypatch.setenv("FAULTS", faults)
        return conformance.check_model(
            path, target=FAULTY_TARGET, out=tmp_path / "out", **{"jobs": 1} | options
        )

    return check_model
