"""A model in a format that is not read is refused by that format's name, whatever the file's name and size."""

import io
import pickle
import zipfile

import pytest

import engine
from tests.workload.messages import names


def zipped(member):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as file:
        file.writestr(member, pickle.dumps({}))
    return content.getvalue()


ONNX = b"\x08\x08\x12\x07pytorch\x1a\x052.9.0:"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.onnx", b"any", "is an ONNX ... model.py:build"),
        ("model.json", ONNX, "is an ONNX model"),
        *((f"model.{suffix}", b"any", "pickled ... model.py:build") for suffix in ["pt", "PTH", "bin", "ckpt", "pkl"]),
        ("model", pickle.dumps({"weight": [1.0]}), "pickled checkpoint"),
        ("model.yaml", zipped("archive/data.pkl"), "pickled checkpoint"),
        ("weights", b'\x20\0\0\0\0\0\0\0{"weight"', "holds weights ... weights="),
    ],
)
@pytest.mark.parametrize("size", [100, 5 << 30])
def test_it_is_refused_with_the_way_out(tmp_path, name, content, message, size):
    with (tmp_path / name).open("wb") as file:
        file.write(content)
        file.truncate(size)
    (tmp_path / "naming.yaml").write_text(f"config: {name}")
    for path in (name, "naming.yaml"):
        with pytest.raises(engine.InputError) as error:
            engine.load(tmp_path / path)
        assert names(error.value, message)
