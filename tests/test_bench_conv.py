"""`cubelet bench conv`, and its tables of layers."""

import pytest

import cubelet as cl
from cubelet import ops
from cubelet.cli.bench import bandwidth
from cubelet.cli.bench.conv import layers, measuring

from .conformance.support import for_each

LAYER = layers.Layer(2, (6, 5), 8, 4, (3, 2), pad=1)


@pytest.fixture(autouse=True)
def no_copy_is_timed(monkeypatch):
    monkeypatch.setattr(bandwidth, "copy_bytes_per_second", lambda device: 1e9)


def read(tmp_path, text):
    (tmp_path / "layers.csv").write_bytes(text.encode())
    return layers.read(tmp_path / "layers.csv", 2)


@for_each(
    "text",
    [
        "h,w,c,k,r,s,pad\n6,5,8,4,3,2,1",
        '"layer, name",h,w,c,k,r,s,"time\n(ms)",pad\nfirst,6,5,8,4,3,2,7,1',
        '\ufeffLayers;\r\n\r\n"Name";H; W ;C;K;R;S;Padding;\r\n"a; b";6;5,0;8;4;3;2;1;\r\n;;;\r\n',
        "k\tc\th\tw\tr\ts\tn\tstride\tpad\r4\t8.0\t6\t5\t3\t2\t2\t\t1\r",
    ],
)
def test_tables_as_spreadsheets_save_them(tmp_path, text):
    assert read(tmp_path, text) == [LAYER]


@for_each(
    "text, message",
    {
        "6,5,8,4,3,2": "no header",
        "w,c,k,s": "no layers",
        "w,c,k,s,c\n": "two columns are c",
        "w,c,k,s\n\n5,1.024,4,2": "line 3: c is '1.024'",
        "w,c,k,s\n5,1,024,4,2": "line 2: it has 5 cells",
        "h,w,c,k,s\n5,5,8,4,2": "no value for r",
        "w,c,k,s\n5,8,4,7": "line 2: there is no output",
        "w,c,k,s,groups\n5,8,4,2,3": "3 groups must divide",
    }.items(),
)
def test_bad_tables(tmp_path, text, message):
    with pytest.raises(cl.ArgumentError, match=message):
        read(tmp_path, text)


def test_every_operator_is_checked_and_timed(bench, tmp_path, monkeypatch):
    pytest.importorskip("torch")
    read(tmp_path, "h,w,c,k,r,s,pad\n6,5,8,4,3,2,1")
    output, rows = bench(f"conv layers.csv --batch 2 --operator {','.join(measuring.OPERATORS)}")
    assert [(x["layer"], x["operator"]) for x in rows] == [
        (str(LAYER), x) for x in measuring.OPERATORS
    ]
    assert rows[0]["tflops"] == 2 * (2 * 6 * 6 * 4) * (8 * 3 * 2) / 1e12
    assert "dgrad, over the table's layers of over 4 channels: geometric mean 2.000" in output
    monkeypatch.setitem(measuring._FUNCTIONS, "dy", lambda *a, **k: ops.conv(*a, **k, flip=True))
    with pytest.raises(cl.Error, match=r"fprop of 2 of 6x5.*elements are wrong"):
        bench("conv layers.csv --batch 2")
