import json
import struct

import numpy as np
import pytest

TYPES = {"F32": np.float32, "BF16": np.uint16, "I64": np.int64}


def encode(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def save(path, **tensors):
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, (dtype, array) in tensors.items():
        offsets = [len(data), len(data) + array.nbytes]
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": offsets}
        data += array.tobytes()
    path.write_bytes(encode(header, data))


def load(path):
    raw = path.read_bytes()
    start = 8 + struct.unpack("<Q", raw[:8])[0]
    assert start % 8 == 0
    return {
        name: np.frombuffer(raw[start:][slice(*e["data_offsets"])], TYPES[e["dtype"]]).reshape(
            e["shape"]
        )
        for name, e in json.loads(raw[8:start]).items()
    }


def bf16(values):
    return (np.array(values, np.float32).view(np.uint32) >> 16).astype(np.uint16)


def test_tensors_are_picked_by_name_and_keep_their_type(library):
    pair = {"w.0": ("BF16", bf16([[1, 2, 3]])), "w:1": ("BF16", bf16([[0.5], [8]]))}
    save(library.folder / "in.safetensors", **pair)
    library("run", "add", "in.safetensors:w.0", "in.safetensors:w:1", "-o", "out.safetensors")
    expected = bf16([[1.5, 2.5, 3.5], [9, 10, 11]])
    assert np.array_equal(load(library.folder / "out.safetensors")["output"], expected)
    doubled = library.run("add", "out.safetensors", "out.safetensors")
    assert doubled.tolist() == [[3, 5, 7], [18, 20, 22]]


def test_outputs_share_a_file_but_never_displace_other_tensors(own):
    x = np.arange(7, dtype=np.float32)
    save(own.folder / "in.safetensors", x=("F32", x), other=("I64", np.arange(3)))
    words = ["run", "half_and_negated", "in.safetensors", "-o"]
    own(*words, "out.safetensors:half", "out.safetensors")
    written = {name: a.tolist() for name, a in load(own.folder / "out.safetensors").items()}
    assert written == {"half": [0, 1, 2], "output1": (-x).tolist()}
    own.refuses(*words, "a.safetensors:y", "a.safetensors:y", cause="is taken already")
    own.refuses(*words, "a.npy", "in.safetensors:x", cause='would lose its tensor "other"')
    assert not list(own.folder.glob("a.*"))


def entry(**changes):
    return {"x": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | changes}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "truncated"),
        (b"\x93NUMPY" * 9, "not a safetensors file"),
        (encode(entry())[:20], "truncated, in its header"),
        (encode(entry(), bytes(7)), 'truncated, in "x"'),
        (encode(b'{"x": '), "header is damaged"),
        (encode(b'{"x":' + b"[" * 10**6), "nested too deeply"),
        (encode({"x": 3}), "no dtype"),
        (encode(entry(dtype="C64"), bytes(8)), 'no dtype like "C64"'),
        (encode(entry(shape=[-2]), bytes(8)), "no valid shape"),
        (encode(entry(shape=[2**40, 2**40]), bytes(8)), "do not fit its shape"),
        (encode(entry(data_offsets=[4, 8]), bytes(8)), "do not fit its shape"),
        (encode({"a": 1, "b": 2}), 'no tensor "x" among its 2'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_named(library, content, cause):
    (library.folder / "in.safetensors").write_bytes(content)
    library.refuses("run", "softmax", "in.safetensors", "-o", "out.npy", cause=cause)
