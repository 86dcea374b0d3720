import gzip
import zipfile

import numpy as np
import pandas as pd
import pytest
import torch

from gnnsparse.io import FormatError, read_edge_list

pytestmark = pytest.mark.filterwarnings("error")

NUMBERED = [(1, 2), (2, 30), (30, 1), (30, 4)]
NAMED = [("ann", "bob"), ("bob", "cy"), ("cy", "ann")]


@pytest.fixture
def read(tmp_path):
    """The edges of a file with this content, as sorted (source, target) or (source, target, weight)."""

    def read(content, name="edges.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        adj, ids = read_edge_list(tmp_path / name, **options)
        target, source, weight = adj.coo()
        columns = [ids[source.numpy()], ids[target.numpy()], *([] if weight is None else [weight])]
        return sorted(zip(*(column.tolist() for column in columns), strict=True))

    return read


@pytest.mark.parametrize("separator", [",", ";", "\t", " ", "   ", ", ", "|", " \t "])
@pytest.mark.parametrize("edges", [NUMBERED, NAMED], ids=["numbers", "names"])
@pytest.mark.parametrize(
    "above",
    [
        "",
        "source{0}target\n",
        "FROM{0}To\n",
        "id_1{0}id_2\n",
        '# a "comment, with; much\n% another\n',
        "# FromNodeId{0}ToNodeId\n",
        "Friends of the chess club\n",
        "Friends of the chess club\n\nsource{0}target\n",
        "\n\n",
    ],
)
def test_separators_headers_titles_and_comments_change_nothing(read, separator, edges, above):
    rows = "".join(f"{source}{separator}{target}\n" for source, target in edges)

    assert read(above.format(separator) + rows) == edges


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff1,2\r\n2,30\r\n30,1\r\n30,4",
        "1,2\r2,30\r30,1\r30,4\r",
        "1,2\n\n2,30\n  \n,\n30,1\n30,4\n,\n\n",
        "1 2\n  \n 2 30 \n\t\n30\t1\n30 4\n",
        "1\t2\n2\t\t30\n30 1\n30\t4\n",
        '"1","2"\n"2","30"\n"30","1"\n"30","4"\n',
        "1,2,\n2,30,\n30,1,\n30,4,\n",
        "1,2\n# 5,6\n#7,8\n2,30 # a note\n30,1\n30,4\n",
        "1.0,2.0\n2.0,30.0\n3.000e+01,1\n30,4\n",
        "paper,cites\n1,2\n2,30\n30,1\n30,4\n",
        "target,source\n2,1\n30,2\n1,30\n4,30\n",
        "kind,source,target\nx,1,2\nx,2,30\nx,30,1\ny,30,4\n",
        ",0,1\n0,1,2\n1,2,30\n2,30,1\n3,30,4\n",
        "sep=;\nsource;target\n1;2\n2;30\n30;1\n30;4\n",
        "Title,\nExported,2024-01-01\n,\nsource,target\n1,2\n2,30\n30,1\n30,4\n",
    ],
)
def test_resaved_file_gives_the_same_edges(read, content):
    assert read(content) == NUMBERED


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("to_account,from_account\n1,2\n", [(2, 1)]),
        ("target_gene,source_gene\na,b\n", [("b", "a")]),
        ("cited_paper_id,citing_paper_id\n1,2\n", [(2, 1)]),
        ("ToBank,FromCustomer\n1,2\n", [(2, 1)]),
        ("source,relation,target\nann,likes,tea\n", [("ann", "tea")]),
        ("source,target,year\n1,2,2010\n2,3,2011\n", [(1, 2), (2, 3)]),
        ("source,target,weight:float\n1,2,0.5\n", [(1, 2, 0.5)]),
        ("source,target,Weight (kg)\n1,2,0.5\n", [(1, 2, 0.5)]),
        ("source,target,weight\n1,2,\u22120.5\n", [(1, 2, -0.5)]),
        ("ann,1200 # 5\nbob,1200 # 6\n", [("ann", "1200 # 5"), ("bob", "1200 # 6")]),
        ("1 2 0.5 # a note\n2 3 1\n", [(1, 2, 0.5), (2, 3, 1)]),
        (":START_ID,role,:END_ID\nann,Neo,m1\nann,Max,m2\n", [("ann", "m1"), ("ann", "m2")]),
        ("word,context,count\na,b,3\n", [("a", "b", 3)]),
        ("0,1,5\n1,2,1\n2,0,2\n", [(0, 1, 5), (1, 2, 1), (2, 0, 2)]),
        ("0 1 {}\n1 2 {}\n", [(0, 1), (1, 2)]),
        ("a b {'color': 'red', 'weight': 2.5}\nb c {}\n", [("a", "b", 2.5), ("b", "c", 1)]),
        ("a b {'count': 3}\nb c {'count': 2}\n", [("a", "b", 3), ("b", "c", 2)]),
        ('1 2 {"weight": 3, "count": 9}\n', [(1, 2, 3)]),
        ("start,end,road,surface\n1,2,A1,asphalt\n", [(1, 2)]),
        ("Source,Target,Start,End\n1,2,2010,2015\n2,3,2011,2012\n", [(1, 2), (2, 3)]),
        ("start_time,end_time,start_station,end_station\n08:10,08:25,7,9\n", [(7, 9)]),
        ("from,to,text,language\n214328887,34428380,hi,en\n", [(214328887, 34428380)]),
        (":START_ID(Person),:END_ID(Person),:TYPE\nann,bob,KNOWS\n", [("ann", "bob")]),
        ("% asym posweighted\n% 2 3 3\n1 2 5 0\n2 3 1 7\n", [(1, 2, 5), (2, 3, 1)]),
        ("7 2 4 1289241911\n7 5 2 1289241941\n", [(7, 2, 4), (7, 5, 2)]),
        ("user_id:token\titem_id:token\nann\ttea\n", [("ann", "tea")]),
        ("user_id:token\titem_id:token\trating:float\ttimestamp:float\n1\t9\t4\t881250949\n", [(1, 9, 4)]),
    ],
)
def test_column_roles_are_inferred(read, content, expected):
    assert read(content) == expected


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("ann,1200 # 5\nbob,1200 # 6\n", [("ann", "1200 # 5"), ("bob", "1200 # 6")]),
        ("# 1 fan,#ai\n% off,#ai\n", [("# 1 fan", "#ai"), ("% off", "#ai")]),
        ("ann,#ai\n# 1 fan,ann\n", [("# 1 fan", "ann"), ("ann", "#ai")]),
        ('ann,bob\n"# ann",bob\n', [("# ann", "bob"), ("ann", "bob")]),
        ("ann,bob\n# bob,ann\n# checked, twice\n# the end\n", [("ann", "bob")]),
    ],
)
def test_comment_marks_in_ids_are_told_from_comments(read, content, expected):
    assert read("source,target\n" + content) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_text_encodings(read, encoding):
    assert read("from,to\nJosé,Köln €\n".encode(encoding)) == [("José", "Köln €")]


@pytest.mark.parametrize("name", ["e.parquet", "e.csv.zip", "e.csv.bz2", "e.csv.xz"])
def test_file_formats_equal_a_dataframe(tmp_path, name):
    frame = pd.DataFrame({"to": [7, 9], "from": [9, 10**12], "weight": [0.1, 2]})
    (frame.to_parquet if name.endswith("parquet") else frame.to_csv)(tmp_path / name)

    for source in (tmp_path / name, frame):
        adj, ids = read_edge_list(source)
        assert (ids.tolist(), adj.to_dense().tolist()) == ([7, 9, 10**12], [[0, 0.1, 0], [0, 0, 2], [0, 0, 0]])


def test_ends_may_be_the_index_of_a_grouped_dataframe():
    frame = pd.DataFrame({"source": [7, 7, 9], "target": [9, 9, 7]}).value_counts().to_frame()

    assert read_edge_list(frame)[0].to_dense().tolist() == [[0, 1], [2, 0]]


def test_zip_with_several_files_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "e.zip", "w") as archive:
        archive.writestr("a.csv", "1,2\n")
        archive.writestr("b.csv", "3,4\n")

    with pytest.raises(FormatError, match=r"holds 2 files \(a.csv, b.csv\)"):
        read_edge_list(tmp_path / "e.zip")


def test_rows_of_several_parser_blocks_keep_their_order_and_numbers(read):
    edges = [(f"{index:x>3000}", f"{index // 2:x>3000}", index + 0.5) for index in range(500)]  # 3 MB
    content = "".join(f"{source},{target},{weight}\n" for source, target, weight in edges)

    assert read(content) == read(content + "# the end\n") == sorted(edges)
    with pytest.raises(FormatError, match="row 502: 'column 3' holds 'x'"):
        read(content + "# the end\na,b,x\n")


def test_gzip(read):
    assert read(gzip.compress(b"1 2\n"), "edges.txt.GZ") == [(1, 2)]


@pytest.mark.parametrize(
    "content",
    [
        "1,2,0.1\n2,3,1200.25\n",
        "1;2;0,1\n2;3;1200,25\n",
        "1 2 0,1\n2 3 1200,25\n",
        "1\t2\t0,1\n2\t3\t1200,25\n",
        'a,b,Weight\n1,2,"0,1"\n2,3,"1200,25"\n',
        "weight;to;from;year\n0,1;2;1;2020\n1,20025E3;3;2;2021\n",
    ],
)
def test_weights_keep_double_precision_under_either_decimal_mark(read, content):
    assert read(content) == [(1, 2, 0.1), (2, 3, 1200.25)]


def test_rows_are_targets_and_repeats_and_loops_are_preserved(tmp_path):
    (tmp_path / "edges").write_text("7 5\n7 5\n5 5\n")
    adj, ids = read_edge_list(str(tmp_path / "edges"))

    assert ids.dtype == np.int64
    assert ids.tolist() == [5, 7]
    assert not adj.has_value()
    assert adj.to_dense().tolist() == [[1, 2], [0, 0]]


@pytest.mark.parametrize(
    "edges",
    [
        [(-3, 10**12), (2**53 + 1, 2**53)],
        [(1, 2**64 + 1), (2**64, 1)],
        [("007", "7"), ("7", "08")],
        [("NA", "null"), ("null", "None")],
        [("#cats", "#dogs"), ("#dogs", "#fish")],
        [("Los Angeles", "New York"), ("New York", "San José")],
        [("http://a.org/#top", "http://b.org/%20"), ("http://b.org/%20", "c")],
        [("node1", "node2"), ("node2", "node3")],
    ],
    ids=str,
)
def test_ids_may_be_any_integers_or_strings(read, edges):
    assert read("".join(f"{source},{target}\n" for source, target in edges)) == edges


def test_ids_argument_sets_the_order_and_allows_isolated_nodes(tmp_path):
    (tmp_path / "edges").write_text("7.0,5\n")
    adj, ids = read_edge_list(tmp_path / "edges", ids=torch.tensor([7, 9, 5]))

    assert ids.tolist() == [7, 9, 5]
    assert adj.to_dense().nonzero().tolist() == [[2, 0]]
    with pytest.raises(ValueError, match="'7' is repeated"):
        read_edge_list(tmp_path / "edges", ids=[7, 5, 7])


def test_header_argument_resolves_an_ambiguous_first_row(read):
    content = "gene,partner\nabc,xyz\n"

    with pytest.raises(FormatError, match="row 1: gene, partner may be a header or an edge"):
        read(content)
    assert read(content, header=True) == [("abc", "xyz")]
    assert read(content, header=False) == [("abc", "xyz"), ("gene", "partner")]
    assert read(content, ids=["abc", "xyz", "gene", "partner"]) == [("abc", "xyz"), ("gene", "partner")]
    assert read("0,1\n5,6\n", header=True) == [(5, 6)]
    assert read("source,target\ntarget,a\n", header=False) == [("source", "target"), ("target", "a")]


def test_columns_by_name_or_position(read):
    assert read("a 1 2 9\na 2 3 8\n", columns=(2, 3, -1)) == [(1, 2, 9), (2, 3, 8)]
    assert read("n,Boss,Clerk\n1,ann,bob\n", columns=("clerk", "boss")) == [("bob", "ann")]


def test_text_ids_takes_ids_as_written(read):
    assert read("1,2\n2,X\n1.0,2\n", text_ids=True) == [("1", "2"), ("1.0", "2"), ("2", "X")]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "has no rows of data"),
        ("source,target\n", {}, "has no rows of data"),
        ("1\n2\n", {}, "has one column"),
        ("# c\n1,2\n\n3,\n", {}, "row 4: an edge needs two node ids"),
        ("5\n1 2\n2 3\n", {}, "row 1: an edge needs two node ids"),
        ("1 2\n3,4\n5,6\n", {}, "row 1: an edge needs two node ids"),
        ("1,2\n#N/A,3\n2,3\n", {}, "row 2: an edge needs two node ids, but one is '#N/A'"),
        ("1,2\nNaN,3\n2,3\n", {}, "row 2: 'NaN' is not an integer"),
        ("NaN,2\n1,3\n2,3\n", {}, "row 1: 'NaN' is not an integer"),
        ("1,2\n1.45647E+14,3\n", {}, r"row 2: '1.45647E\+14' is not an integer"),
        ("1;2\n2;12.000\n", {}, "row 2: '12.000' is not an integer"),
        ("from,to\n1,2\nfrom,to\n2,3\n", {}, "row 1: from, to may be a header or an edge"),
        ("1,2\nfrom,to\n2,3\n", {}, "row 2: 'from' is not an integer"),
        ("ann,bob,heavy\nbob,cy,2\ncy,ann,3\n", {"columns": (1, 2)}, "row 1: .* may be a header or an edge"),
        ("ann bob\nbob,cy\ncy,ann\n", {}, "row 1: ann bob may be a title or an edge"),
        ("dan,eve\nsource,target\nann,bob\n", {}, "row 1: dan, eve may be a title or an edge"),
        ("ann,bob\n#bob,cy\ncy,ann\n", {}, "row 2: '#bob' may begin a comment"),
        ("from,to\n1,2\n2,3,4\n", {}, "row 3: has more cells than the table's 2 columns"),
        pytest.param("# c\n" + "1,2\n" * 300 + "\n2,3,4,5,6\n", {}, "row 303: has more cells", id="late long row"),
        ("1 2 3\n2 3\n3 1\n", {}, "row 2: 'column 3' holds ''"),
        ("a 1 2 9\na 2 3 8\n", {}, "cannot tell which of 4 columns"),
        ("ann likes bob\nbob likes cy\n", {}, "cannot tell which of 3 columns"),
        ("n,boss,clerk\n1,2,3\n", {}, "cannot tell which of 3 columns"),
        ("1,2\n", {"columns": (1, 3)}, "has no column 3"),
        ('from,to\na,"b\nb,c\nc,"d\n', {}, "row 2: .*a quotation mark may be unmatched"),
        ('from,to\na,b\nb,"c\n', {}, "row 3: a quotation mark is never closed"),
        ("1;2;1,500\n2;3;2\n", {}, "row 1: 'column 3' holds '1,500', which may have decimals or thousands"),
        ("1;2;0,5\n2;3;1.500\n", {}, "row 2: .*'1.500', which may have decimals or thousands"),
        ("1;2;0,5\n2;3;1.5\n", {}, "row 2: .*other numbers have a decimal comma"),
        ("1;2;1.500\n2;3;2.250\n3;4;800\n", {}, "row 1: .*'1.500', which may have decimals or thousands.*decimal="),
        ("1\t2\t1.500\n2\t3\t800\n", {}, "row 1: .*'1.500', which may have decimals or thousands"),
        ("person1,person2,from,to\nann,bob,2010,2015\n", {}, "cannot tell which of 4 columns"),
        ("employee,firm,start,end\nann,acme,2010-01-05,2015-03-01\n", {}, "cannot tell which of 4 columns"),
        ("from,to,person1,person2\n2010,2015,ann,bob\n", {}, "cannot tell which of 4 columns"),
        ("employee,firm,from,to\nann,acme,Jan 2010,Mar 2015\n", {}, "cannot tell which of 4 columns"),
        ("guest,host,start_day,end_day\nann,bob,3,7\n", {}, "cannot tell which of 4 columns"),
        ("guest,host,from,to\nann,bob,1,3\nbob,cy,2,5\ncy,ann,4,6\n", {}, "cannot tell which of 4 columns"),
        pytest.param(
            "".join(f"{7 * row % 31},{row + 100},{row + 200}\n" for row in range(25)),
            {},
            "cannot tell which of 3 columns",
            id="shuffled index",
        ),
        ("drug,target,source\naspirin,COX1,DrugBank\n", {}, "cannot tell which of 3 columns"),
        ("source,drug,target\nDrugBank,aspirin,COX1\nDrugBank,codeine,MOR\n", {}, "cannot tell which of 3 columns"),
        ("target,regulator\n1,2\n", {}, "cannot tell which of 2 columns"),
        ("0,5,6\n1,6,7\n2,7,5\n", {}, "cannot tell which of 3 columns.*columns= or --edge-columns"),
        ("1,5,6\n2,6,7\n3,7,5\n", {}, "cannot tell which of 3 columns"),
        ("from,to,distance\n1,2,5\n2,3,7\n", {}, "'distance' may hold edge weights"),
        ("from,to,weight_a,weight_b\n1,2,5,6\n", {}, "'weight_a', 'weight_b' may hold edge weights"),
        ('from\tto\ttext\na\tb\t"Hello\nb\tc\tx\nc\td\tsay "hi\nd\ta\ty\n', {}, "row 2: .*may be unmatched"),
        ('from,text,to\na,"Hello,b\nb,x,c\nc,size 5",d\n', {}, "row 2: .*may be unmatched"),
        ("source,target\nann,bob\n#bob,cy\n", {}, "row 3: '#bob' may begin a comment"),
        ("1,2\n0x1F,3\n", {}, "row 2: '0x1F' is not an integer"),
        (b"PAR1 damaged PAR1", {"name": "e.parquet"}, "e.parquet: "),
        ("1,2,1\n2,3,nan\n", {}, "row 2: .*'nan', which is not a finite number"),
        ("from,to\n1,2\n\n2,9\n", {"ids": [1, 2]}, r"edges.csv, row 4: '9' is not a known node \(1 of 2"),
        ("8,9\n1,2\n", {"ids": [1, 2]}, "row 1: '8' is not a known node"),
        ("x,y\na,b\n", {"ids": ["a", "b"]}, "row 1: x, y may be a header or an edge"),
        ("%%MatrixMarket matrix coordinate real general\n2 2 1\n1 2 3\n", {}, "use read_matrix_market"),
        (b"1,2\n\x81\x8d,3\n", {}, "is not text in UTF-8"),
        ("1,2\n2\x003,4\n", {}, "row 2: holds a NUL"),
        (gzip.compress(b"1,2\n" * 99, mtime=0)[:-9], {"name": "e.gz"}, "cannot be read to its end"),
    ],
)
def test_damaged_or_ambiguous_file_error_names_the_row(read, content, options, message):
    with pytest.raises(FormatError, match=message):
        read(content, **options)


@pytest.mark.parametrize(
    ("file", "options", "nodes", "edges"),
    [
        ("wiki_vote/wiki-Vote.txt", {}, 7_115, 103_689),
        ("webkb_cornell/cornell.cites", {}, 195, 304),
        ("twitch_engb/ENGB_edges.csv", {}, 7_126, 35_324),
        ("ogbl_ddi/raw/edge.csv.gz", {}, 4_267, 1_067_911),
        ("road_bremen/bremen_dist.gr", {"columns": (2, 3, 4)}, 40_461, 86_475),
    ],
)
def test_real_files_have_their_published_sizes(real_data, file, options, nodes, edges):
    adj, ids = read_edge_list(real_data / file, **options)

    assert (len(ids), adj.nnz()) == (nodes, edges)


@pytest.mark.parametrize("last_id", [300, 2**31 - 1, 2**31, 2**40])
def test_integer_ids_are_int64_whatever_the_size_of_later_rows(tmp_path, last_id):
    path = tmp_path / "edges.csv"
    path.write_text("source,target\n" + "".join(f"{node},{node + 1}\n" for node in range(299)) + f"0,{last_id}\n")
    adj, ids = read_edge_list(path)

    assert (ids.dtype, ids.tolist()) == ("int64", [*range(300), last_id])
    assert adj[300].storage.col().tolist() == [0]
