import numpy as np
import pytest

from advmimo.errors import InputError
from advmimo.io.datasets import beside, open_array, open_arrays

MIXED = "id,mod,SNR,i,q\n7,16QAM,-10,0.5,1.5\n8,OOK,0,2.5,3.5\n9,16QAM,10,4.5,5.5\n"
IQ = [[0.5, 1.5], [2.5, 3.5], [4.5, 5.5]]


@pytest.fixture
def read(tmp_path):
    def read(text, columns=""):
        (tmp_path / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return open_array(f"{tmp_path / 't.csv'}{columns}").take(slice(None)).tolist()

    return read


@pytest.mark.parametrize(
    ("text", "columns", "expected"),
    [
        (MIXED, ":i,q", IQ),
        (MIXED, ":I..Q", IQ),
        (MIXED, ":4..5", IQ),
        (MIXED, ":q,4", [row[::-1] for row in IQ]),
        (MIXED, ":snr", [-10, 0, 10]),
        (MIXED, ":mod", ["16QAM", "OOK", "16QAM"]),
        (MIXED.replace(",", ";").replace(".", ","), ":i,q", IQ),
        (MIXED.replace("OOK,0", "OOK,"), ":i,q", IQ),
        ("p0,p10,x,p2\n1.5,2,3,4\n", ":p0..p10", [[1.5, 4, 2]]),
        ("i0,q0,i1,q1\n1.5,2,3,4\n", ":i0..q1", [[1.5, 2, 3, 4]]),
        ("i0,q0,i1,q1\n1.5,2,3,4\n", ":1..3", [[1.5, 2, 3]]),
        ("Date,Unit Pos,Remarks\n45292,1.5,ok\n", "", [1.5]),
        ("Unit Pos,b\n1.5,2\n", ":unit_pos", [1.5]),
        ("kind\nrare\ne\u0301\n\xe9\n", "", ["rare", "\xe9", "\xe9"]),
        ("3\n0\n2\n", "", [3, 0, 2]),
        ("0\n1\n2\n", "", [0, 1, 2]),
        ("Run 4\n\nlabel\n3\n0\n\n2\n", ":label", [3, 0, 2]),
        ("# label\n3\n0\n", ":label", [3, 0]),
        ("kind,x\n#1,0.5\nidle,1.5\n# a remark\n#2,2.5\n", ":kind", ["#1", "idle", "#2"]),
        ("kind,x,y\n#1,0.5,1.5\n#2,2.5,3.5\n#1,4.5,5.5\n", ":x,y", IQ),
        ("kind\n#1\n#2\n#1\n", "", ["#1", "#2", "#1"]),
        ('kind,x\na,0.5\n"#b",1.5\n', ":kind", ["a", "#b"]),
        ("y,x\n1,0.5\n#2,1.5\n3,2.5\n", ":x", [0.5, 2.5]),
        ("#kind,x\na,0.5\nb,1.5\n", ":x", [0.5, 1.5]),
        (",0\n0,5\n1,5\n2,3\n", "", [5, 5, 3]),
        (",label\n0,b\n1,a\n2,b\n", "", ["b", "a", "b"]),
        (",0\n0,b\n1,a\n2,b\n", "", ["b", "a", "b"]),
        ("index,device_id\n0,5\n1,5\n2,3\n", "", [5, 5, 3]),
        ("b\na\nb\na\n", "", ["b", "a", "b", "a"]),
        ("Survey\n\nkind\nAM DSB\nnone\nAM DSB\nnone\n", "", ["AM DSB", "none", "AM DSB", "none"]),
        ("kind\nb\na\nb\nc\n", "", ["b", "a", "b", "c"]),
        ("file,kind\nx.bin,b\ny.bin,a\nz.bin,b\n", ":kind", ["b", "a", "b"]),
        ("file;kind;snr\nx;b;0,5\ny;a;1,5\nz;b;2\n", ":snr", [0.5, 1.5, 2]),
        ("kind,snr\nb,\na,1\nb,2\n", ":kind", ["b", "a", "b"]),
        ('index,pos,beam\n4,"[0.5, 1]",3\n2,"[2, 3]",1\n', ":pos", [[0.5, 1], [2, 3]]),
        (
            'a,b,y\n"[1. 2.\n 3.]","[4.\n 5.]",7\n"[0. 0.\n 1.]","[2. 3.]",8\n',
            ":b,y",
            [[4, 5, 7], [2, 3, 8]],
        ),
        ('iq,y\n"[[1, 2], [3, 4]]",7\n', ":iq", [[1, 2, 3, 4]]),
        ('h,y\n"[(1+2j), (3-1j)]",7\n', ":h", [[1 + 2j, 3 - 1j]]),
        (f"drive,x\n{10**17},1.5\n{10**17 + 1},2\n", ":drive", [str(10**17), str(10**17 + 1)]),
        ("h,k\n1+2i,3\n3-1i,4\n", ":h", [1 + 2j, 3 - 1j]),
        ("x,y,los\n0.5,1,True\n1.5,2,False\n", "", [[0.5, 1, 1], [1.5, 2, 0]]),
        ("1,2,3,4\n5,6,7,9\n", "", [[5, 6, 7, 9]]),
        ("1,2,3,4\n", "", [[1, 2, 3, 4]]),
        ("0,1\n0.5,1.5\n2.5,3.5\n4.5,5.5\n", "", IQ),
        ("0,1\n1,0\n0,1\n", ":1..2", [[0, 1], [1, 0], [0, 1]]),
        ("0,1,2,3,label\n4,5,6,7,1\n", ":0..2", [[4, 5, 6]]),
        ("0,1,2,3,label\n4,5,6,7,1\n", ":#1,=3", [[4, 7]]),
        ('"a,b",c\n1.5,2\n3.5,4\n', ":a,b", [1.5, 3.5]),
    ],
)
def test_columns_are_read_as_meant(read, text, columns, expected):
    assert read(text, columns) == expected


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        (MIXED, ":label", "no column 'label'; choose from id, mod, SNR, i, q; or 1..5"),
        (MIXED, ":0..2", "no column '0'"),
        (MIXED, ":q..i", "turn q..i round"),
        (MIXED, ":i,4", "names a column twice"),
        (MIXED, ":mod,i", "column mod holds text"),
        (MIXED.replace("OOK", ""), ":mod", "row 3, column 2: the cell is empty"),
        (MIXED.replace("OOK", "#N/A"), ":mod", "row 3, column 2: '#N/A' stands for a missing"),
        (MIXED.replace("OOK,0", "OOK,O"), ":snr", "row 3, column 3: 'O' is not a finite"),
        (MIXED.replace("OOK", "\xe9t\xe9").encode("cp1252"), ":mod", "row 3.*not in UTF-8"),
        (MIXED.encode("utf-16"), ":mod", "not UTF-8"),
        (MIXED + "Total,,0,7.5,10.5\n", ":i,q", "row 5 is no sample"),
        ("a,A,b\n1,2,3\n", ":a ", "columns 1, 2 are all headed"),
        ("0,1,2,3,label\n4,5,6,7,1\n", ":1..3", "#1 for the number.*=1 for the name"),
        ("x,y,label\n0.5,1,3\n", "", r"say which of its columns x, y, label, as in .*t\.csv:label"),
        ("kind,snr\nb,1\na,2\n", "", "say which of its columns"),
        ("snr\n0,5\n1,25\n", "", "commas could be decimal marks"),
        ("label\nNA\n1\n2\n", "", "row 2, column 1"),
        ("a,b,c,d\n1.5,2,3,4 dB\n2.5,3,4,5 dB\n", "", "column d holds text"),
        (MIXED.replace("9,16QAM", "9,16qam"), ":mod", "row 4 has '16qam', and row 2 has '16QAM'"),
        (MIXED.replace("OOK", "\x1b[32mOOK"), ":mod", "control character"),
        ("a,b\nabout 1.5,2.5\n3.5,4.5\n5.5,6.5\n", "", "row 2, column 1"),
        ("a,b,c\n1.5,2,(3.5)\n3.5,4,(1.5)\n", "", "column c holds text"),
        ("a;b\n1,5;2,5\n1.003,5;4,5\n2.003,5;4,5\n", "", "column a holds text|row 3"),
        ("p0,p2,p1\n1.5,2,3\n", "", r"csv:p0\.\.p2 for that order, or .*csv:1\.\.3 for"),
        ('a,y\n"[1. 2.\n 3.]",7\n"[1. ... 3.]",8\n"[1. 2. 3.]",8\n', ":a", "row 4, column 1"),
        (MIXED.replace("OOK", "O" * 300), ":mod", "300 characters; the limit is 256"),
        ("kind,x\n#a,0.5\nb,1.5\nb,2.5\n", ":x", "row 2 could be a sample or a comment"),
        ("kind\nb\n#a\nb\n", "", "row 3 could be .* '#a' in double quotes"),
        ("", "", "no row of samples"),
    ],
)
def test_what_is_unclear_is_named(read, text, columns, message):
    with pytest.raises(InputError, match=message):
        read(text, columns)


def test_a_whole_table_lacks_the_columns_that_other_sources_name(tmp_path):
    (file := tmp_path / "t.csv").write_text(MIXED)
    inputs, labels, _ = open_arrays([file, f"{file}:mod", beside("snr", [file])])
    assert inputs.take(slice(None)).tolist() == IQ
    assert (inputs.header, inputs.row_name(2)) == (["i", "q"], "row 4")
    assert labels.is_text
    assert labels.take(np.array([1])).tolist() == ["OOK"]


def test_two_tables_in_different_orders_are_refused(tmp_path):
    (tmp_path / "x.csv").write_text("id,i,q\n0,0.5,1\n1,1.5,2\n2,2.5,3\n")
    (tmp_path / "y.csv").write_text("id,label\n1,4\n3,5\n2,4\n")
    with pytest.raises(InputError, match=r"row 3 has the id 3, but .* has 1 there"):
        open_arrays([tmp_path / "x.csv", tmp_path / "y.csv"])
