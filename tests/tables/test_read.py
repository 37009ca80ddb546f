import io
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

from jaxel.runtime.checks import RowError
from jaxel.tables import ReadOptions, formats, read_table, rows_as_in_file

CLEAN = "cost,age\n1.5,30\n2.25,41\n"
R_TABLE = '"cost" "age"\n"1" 1.5 30\n"3" 2.25 41\n'
VALUES = {"cost": [1.5, 2.25], "age": [30, 41]}
SIX_ROWS = "cost,age,name\n1.5,30,a\n2,41,b\n3,25,c\n1,60,d\n2,33,e\n4,50,f\n"


@pytest.fixture
def read(tmp_path):
    def read(content, wanted=("cost", "age"), only_wanted=True, **options):
        path = tmp_path / "table"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, wanted, only_wanted, ReadOptions(**options))

    return read


def workbook(**sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(content := io.BytesIO())
    return content.getvalue()


def saved(frame, kind, **options):
    getattr(frame, f"to_{kind}")(content := io.BytesIO(), **options)
    return content.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " | "),
        "sep=;\ncost;age;\n1,5;30;\n2,25;41;\n;;\n",
        'cost,age\n"1,5",30\n"2,25",41\n',
        'Costs, by age\n\n Cost , AGE ,note\n1.5,30,\n,,\n  \n2.25,41,"a,\nb"\n',
        'Exported by "Ann" today\nVariables:,2\n,cost,age\n0,15e-1,30.0\n1,+2.25,４１\n',
        "cost,age\n€1.50,30\n€2.25,41\n",
        CLEAN.replace(",", " "),
        "Costs by age\n\n  cost   age \n  1,5 \t 30\n 2,25    41 \n",
        "# cost age\n1.5e+00 3.0e+01\n2.25e+00 4.1e+01\n",
        *(R_TABLE.replace(" ", separator) for separator in " \t;,"),
        *(R_TABLE.replace(" ", separator).replace('"', "") for separator in " \t"),
        "cost\tage\nMazda RX4\t1.5\t30\nValiant\t2.25\t41\n",
        '"cost" "a, b" "age"\n"Mazda RX4" 1.5 "c d" 30\n"Valiant" 2.25 NA 41\n',
        "Report on cost by age\nname,cost,age\nA B C D E,1.5,30\nF G H I J,2.25,41\n",
    ],
)
def test_a_resaved_file_reads_like_the_clean_one(text, read):
    assert read(text).to_dict("list") == VALUES


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("name", ["coût", "Größe", "µg", "año (€)"])
def test_encodings(name, encoding, read):
    table = read(f"{name};city\n1,5;Zürich\n2;São Paulo\n".encode(encoding), [name, "city"])
    assert table.to_dict("list") == {name: [1.5, 2], "city": ["Zürich", "São Paulo"]}


def test_a_named_encoding(read):
    assert read("цена\n1\n2\n".encode("cp1251"), ["цена"], encoding="cp1251")["цена"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("text", "decimal", "values"),
    [
        ("x\n1,5\n−2,25\n", None, [1.5, -2.25]),
        ("x\n1.234\n5.678\n", None, [1.234, 5.678]),
        ("x,y\n1.234,1\n250,2\n", None, [1.234, 250]),
        ("x;y\n1,234;0,5\n5,678;2\n", None, [1.234, 5.678]),
        ("x;y\n1.234;1\n5.678,5;2\n", None, [1234, 5678.5]),
        ("x;y\n1\u00a0234,5;1\n12;2\n", None, [1234.5, 12]),
        ('x,y\n"1,234",1\n"5,678.5",2\n', None, [1234, 5678.5]),
        ("x;y\n1,234;1\n5,678;2\n", ",", [1.234, 5.678]),
        ("x;y\n1,234;1\n5,678;2\n", ".", [1234, 5678]),
        ("x\n0.1234567890123456789\n1e-320\n", None, [0.1234567890123456789, 1e-320]),
        ("x\nTRUE\nfalse\n", None, [1, 0]),
    ],
)
def test_numbers(text, decimal, values, read):
    assert read(text, ["x"], decimal=decimal)["x"].tolist() == values


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("cost,age\n", "no rows"),
        ("1,2\n3,4\n", "no header"),
        (CLEAN.replace("cost", "costs"), "did you mean 'costs'"),
        ("Title\n\n" + CLEAN + "\nfree,20\n", "'cost' has 'free' in row 7"),
        ('cost,age,note\n1,2,"a\nb"\n3,4,\nfree,5,\n', "'free' in row 5"),
        ("cost,age\n1,none\n2,none\n3,none\n4,7\n5,8\n", "'none' in row 2"),
        (CLEAN + "1e999,20\n", "'inf' in row 4"),
        (CLEAN + "3,\n", "'age' has a missing value in row 4.*--missing drop"),
        (CLEAN + "1,5,20\n", "row 4 has more cells"),
        ("cost,age\n1,5,30\n2,25,41\n", "row 2 has more cells"),
        ("name,cost,age\nAnn,1,5,30\nBob,2,25,41\n", "row 2 has more cells"),
        ("cost\tage\n1.5\t30\t7\n2.25\t41\t8\n", "row 2 has more cells"),
        ("town cost age\nBern 1 2\nSt Gallen 3 4\nChur 5 6\n", "row 3 has more cells.*a space"),
        ("cost age id\n1 2 3\n4   5\n6 7 8\n", "row 3 has fewer cells"),
        (R_TABLE.replace("cost", "costs"), "did you mean 'costs'"),
        ("1 2\n3 4\n", "no header"),
        ('"cost"x,"age\n', "row 1 .* quotes"),
        ("cost,age,note\n1,2,\n3,4,\n1,5,20,\n", "row 4 has more cells"),
        ("cost,age,id\n1,2,7\n3,4,8\n5,9\n", "row 4 has fewer cells"),
        ('cost,age,note\n1,2,"a\n3,4,b\n', "row 2 .* quotes"),
        ("cost;age\n1,234;30\n5,678;41\n", "'1,234' in row 2.*--decimal"),
        ("cost;age\n1.234;30\n5.678;41\n", "'1.234' in row 2.*--decimal"),
        ("cost\tage\n987\t30\n1.234\t41\n", "'1.234' in row 3.*--decimal"),
        (CLEAN + '"1,234",20\n', "'1,234' in row 4.*--decimal"),
        (CLEAN + '"1,5",20\n', "'1,5' in row 4.*other decimal mark"),
        ("cost,age\n12%,30\n15%,41\n", "'12%' in row 2"),
        ("cost,age\n12 kg,30\n15 kg,41\n", "'12 kg' in row 2"),
        ("cost,age\n$1,30\n€2,41\n", "'\\$1' in row 2"),
        ("cost,age\n1,old\n2,young\n3,Old\n", "'Old' in row 4, but 'old'"),
        ("cost,age,age\n1,2,3\n", "two columns"),
        (b"\xd0\xcf\x11\xe0 an old workbook", "not CSV"),
        (b"PK\x03\x04 cut short", "cannot be read as xlsx"),
        (b"PAR1 cut short", "cannot be read as Parquet"),
        (b"<stata_dta> cut short", "cannot be read as Stata"),
    ],
)
def test_a_doubtful_file_is_refused(content, cause, read):
    with pytest.raises(ValueError, match=cause):
        read(content)


@pytest.mark.parametrize(
    "ending", ["13.5,239,\n", "13.5,39.8,\n", "13.5,Total,\n", "13.5,,TOTAL:\n2.25,39.8,Mean\n4,60,Max\n"]
)
def test_totals(ending, read):
    with pytest.raises(ValueError, match=r"row 8 .*total.*--totals drop"):
        read(SIX_ROWS + ending)
    table = read(SIX_ROWS + ending, totals="drop")
    assert table["cost"].tolist() == [1.5, 2, 3, 1, 2, 4]
    assert table.attrs == {"dropped": 0, "totals": ending.count("\n")}
    assert len(read(SIX_ROWS + ending, ["cost"], totals="keep")) == 6 + ending.count("\n")


def test_a_total_is_noticed_above_a_footnote(read):
    with pytest.raises(ValueError, match="row 8 is the total"):
        read(SIX_ROWS + "13.5,239,\n,,Source: a survey\n", missing="drop")


@pytest.mark.parametrize(
    "text", [SIX_ROWS + "2,20,Max\n", "cost\n1\n2\n3\n4\n10\n", "cost\n0\n0\n1\n0\n0\n0\n1\n"]
)
def test_an_ordinary_last_row_is_not_a_total(text, read):
    assert len(read(text, ["cost"], totals="drop")) == text.count("\n") - 1


def test_missing_rows_are_dropped_and_counted(read):
    table = read("cost,age,note\n1.5,30,\nNA,5,x\n7,,x\n2.25,41,\n", missing="drop")
    assert (table.to_dict("list"), table.index.tolist(), table.attrs["dropped"]) == (VALUES, [2, 5], 2)
    assert read('cost\n1\n""\n\n2\n', ["cost"], missing="drop").attrs["dropped"] == 1


def test_labels_are_kept_as_written(read):
    table = read("a,b,c\n1,1.1,10\n2,1.10,2\n3+,1.2,2\n", "abc", labels=("A", "b", "c"))
    assert table.to_dict("list") == {"a": ["1", "2", "3+"], "b": ["1.1", "1.10", "1.2"], "c": [10, 2, 2]}
    with pytest.raises(ValueError, match="did you mean 'age'"):
        read(CLEAN, labels=("agee",))


def test_every_column(read):
    table = read("Title\nName,COST\na,1\n,2\n", ["cost"], only_wanted=False)
    assert (list(table), len(table)) == (["Name", "cost"], 2)


def test_a_workbook(read):
    rows = [["Costs"], [], [None, "Cost", "age"], [None, 1.234, "30"], [], [None, 250, 41]]
    content = workbook(notes=[["About the data"]], data=rows)
    for decimal in None, ",":
        assert read(content, decimal=decimal).to_dict("list") == {"cost": [1.234, 250], "age": [30, 41]}
    two = workbook(old=rows, new=[*rows, [None, "free", 3]])
    with pytest.raises(ValueError, match="--sheet new"):
        read(two)
    with pytest.raises(ValueError, match="'free' in row 7"):
        read(two, sheet="new")


@pytest.mark.parametrize("kind", ["csv", "excel", "parquet", "stata"])
def test_each_format_on_standard_input(kind, monkeypatch):
    frame = pd.DataFrame(VALUES | {"Group": ["b", "a"]})
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(saved(frame, kind))))
    table = read_table(Path("-"), ["cost", "age", "group"], only_wanted=True)
    assert table.to_dict("list") == VALUES | {"group": ["b", "a"]}


def test_stata_value_labels(read):
    frame = pd.DataFrame({"foreign": [0, 1, 1], "region": [1, 2, 3], "cost": [5, 7, 99]})
    labels = {"foreign": {0: "no", 1: "yes"}, "region": {1: "N", 2: "S", 3: "E"}, "cost": {99: "refused"}}
    content = saved(frame, "stata", value_labels=labels, version=118)
    table = read(content, ["foreign", "region"])
    assert table.to_dict("list") == {"foreign": [0, 1, 1], "region": ["N", "S", "E"]}
    others = saved(frame, "stata", value_labels={"region": labels["region"]}, version=118)
    assert read(others, ["cost"], only_wanted=False)["region"].tolist() == ["N", "S", "E"]
    with pytest.raises(ValueError, match="'refused' in row 3"):
        read(content, ["cost"])


def test_a_missing_value_in_parquet(read):
    frame = pd.DataFrame({"cost": [1.5, np.nan, 3, 2.25], "age": pd.array([30, 1, None, 41], "Int64")})
    assert read(saved(frame, "parquet"), missing="drop").to_dict("list") == VALUES


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_long_ids_stay_apart(read, kind):
    ids = pd.array([2**60 + 1, 2**60 + 2, None, 2**60 + 1], "Int64")
    content = saved(pd.DataFrame({"cost": [1, 7, 2, 4], "id": ids}), kind, index=False)
    assert read(content, ["id"], missing="drop", labels=("id",))["id"].cat.codes.tolist() == [0, 1, 0]
    with pytest.raises(ValueError, match=r"too many digits.*--labels id"):
        read(content, ["id"], missing="drop")


def test_a_parquet_factor_with_numbers_for_levels(read):
    frame = pd.DataFrame({"region": [10, 2, None, 3], "ill": [0, 1, 1, 0]}, dtype="Int8").astype("category")
    table = read(saved(frame, "parquet"), ["region", "ill"], missing="drop")
    assert list(map(str, table["region"].cat.categories)) == ["2", "3", "10"]
    assert table["ill"].dtype == np.int64


def test_the_size_limit(read, monkeypatch):
    monkeypatch.setattr(formats, "LARGEST_FILE", 10)
    with pytest.raises(ValueError, match="larger than the limit"):
        read(CLEAN)


def test_a_models_message_gets_the_files_row(read):
    with pytest.raises(ValueError, match=r"^row 5 is singled out by 'row 1'$"):  # noqa: SIM117
        with rows_as_in_file(read("Title\n\n" + CLEAN)):
            raise RowError("", 1, " is singled out by 'row 1'")


@pytest.mark.parametrize(("separator", "quote"), [(" ", '"'), (" ", ""), ("\t", ""), (",", '"')])
def test_a_lone_column_with_row_names(separator, quote, read):
    values = [345, 120, 678, 901, 234, 567, 890, 123, 456, 789]
    rows = [f"{quote}{i}{quote}{separator}{value}\n" for i, value in enumerate(values, 1)]
    assert read(f"{quote}cost{quote}\n" + "".join(rows), ["cost"])["cost"].tolist() == values


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        (R_TABLE, VALUES),
        (CLEAN.replace(",", " | "), VALUES),
        ("Hospital costs\n" + CLEAN.replace(",", ", "), VALUES),
        ("body weight\n70\n81\n", {"body weight": [70, 81]}),
        ("town\nNew York\nSan Jose\n", {"town": ["New York", "San Jose"]}),
    ],
)
def test_spaces_where_no_column_is_named(text, columns, read):
    assert read(text, [], only_wanted=False).to_dict("list") == columns


@pytest.mark.parametrize("kind", ["csv", "excel"])
def test_descriptions_below_the_header(kind, read):
    costs = ["Total cost,\nin euros", '{"ImportId":"QID1"}', 1.5, 2.25, 4]
    content = saved(pd.DataFrame({"cost": costs, "age": ["Age", "QID2", 30, 41, 7]}), kind, index=False)
    with pytest.raises(ValueError, match=r"'Total cost.* in row 2.*--skip 2"):
        read(content)
    assert read(content, skip=2).to_dict("list") == {"cost": [1.5, 2.25, 4], "age": [30, 41, 7]}


def test_values_that_mean_missing(read):
    text = "cost;age\n1,5;30\n-9,0;5\n3;refused\n2,25;41\n7;-9\n"
    with pytest.raises(ValueError, match="--na refused"):
        read(text)
    table = read(text, na=(-9, "refused"), missing="drop")
    assert (table.to_dict("list"), table.attrs["dropped"]) == (VALUES, 3)


@pytest.mark.parametrize("labels", [(), ("region",)])
@pytest.mark.parametrize("dtype", [object, "category"])
def test_the_label_na_in_parquet(labels, dtype, read):
    frame = pd.DataFrame({"region": pd.Series(["NA", "EU", None, "NA"], dtype=dtype)})
    table = read(saved(frame, "parquet"), ["region"], missing="drop", labels=labels)
    assert table["region"].tolist() == ["NA", "EU", "NA"]


def test_the_label_na_in_text(read, tmp_path):
    text = "region,code\nNA,1\nEU,NA\n,2\nAS,3\n"
    with pytest.raises(ValueError, match=r"row 2.*such as NA.*--labels region"):
        read(text, ["region"])
    assert read(text, ["region"], missing="drop", labels=("region",))["region"].tolist() == ["NA", "EU", "AS"]
    assert read(text, ["code"], missing="drop", labels=("code",))["code"].tolist() == [1, 2, 3]
    in_c = read_table(tmp_path / "table", ["region"], True, ReadOptions(missing="drop"), factors=["region"])
    assert in_c["region"].tolist() == ["EU", "AS"]


def labelled(codes, labels):
    return saved(pd.DataFrame({"x": codes}), "stata", value_labels={"x": labels}, write_index=False)


@pytest.mark.parametrize("codes", [[30, 41, 52], [1.5, 2.25, 7]])
def test_stata_labels_that_match_no_value_leave_numbers(codes, read):
    column = read(labelled(codes, {-9: "refused"}), "x")["x"]
    assert (column.tolist(), column.dtype.kind in "if") == (codes, True)


def test_stata_labels_on_a_few_values_need_the_users_word(read):
    content = labelled([2, -9, 0, -8, 2, -7, 0], {-9: "refused", -8: "unsure", -7: "not asked"})
    with pytest.raises(ValueError, match=r"'refused' in row 2.*--na -9 .*--numbers x .*--labels x"):
        read(content, "x")
    assert read(content, "x", na=("-9", -8, "not asked"), missing="drop")["x"].to_numpy().tolist() == [
        2,
        0,
        2,
        0,
    ]
    assert read(content, "x", numbers=("x",))["x"].sum() == -20
    levels = read(content, "x", labels=("x",))["x"].cat.categories
    assert list(levels) == ["refused", "unsure", "not asked", "0", "2"]


def test_two_stata_codes_with_one_label_stay_apart(read):
    column = read(labelled([9, 1, 8, 2], {1: "b", 2: "NA", 8: "other", 9: "other"}), "x")["x"]
    assert column.tolist() == ["other (9)", "b", "other (8)", "NA"]
    assert column.cat.codes.tolist() == [3, 0, 2, 1]
