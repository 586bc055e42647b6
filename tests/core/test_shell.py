import pytest

from conformance.core.shell import format_shell_command, quote_windows_argument


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        (r"reports\latest\größe.jsonc", r"reports\latest\größe.jsonc"),
        ("ort-web@1.31.1", "ort-web@1.31.1"),
        (r"C:\My Models\a&b.onnx", r'"C:\My Models\a&b.onnx"'),
        ("C:\\My Shaders\\", '"C:\\My Shaders\\\\"'),
        ("Conv,Relu", '"Conv,Relu"'),
        ("@list", '"@list"'),
        ("", '""'),
        ("it's $(x)", "'it''s $(x)'"),
    ],
)
def test_windows_quoting(argument, expected):
    assert quote_windows_argument(argument) == expected


def test_posix_quoting():
    assert format_shell_command(["run", "a b"]) == "run 'a b'"
