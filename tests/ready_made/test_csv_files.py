from datetime import date

import pytest

from treadle_tools import Tables
from treadle_tools.csv_files.table import read_csv

YEAR = date.today().year


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "t.csv").write_bytes(text.encode(encoding))
        columns, notes = read_csv(tmp_path / "t.csv")
        return {name: list(column.values) for name, column in columns.items()}, " ".join(notes)

    return read


@pytest.fixture
def column(read):
    def column(name, cells, separator=","):
        columns, notes = read(f"k{separator}{name}\n" + "".join(f'x{separator}"{cell}"\n' for cell in cells))
        return columns[name], notes

    return column


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_encodings(read, encoding):
    assert read("Café;Price\r\nThé;£1\r\nÅl;£2\r\n", encoding)[0] == {"Café": ["Thé", "Ål"], "Price": [1, 2]}


@pytest.mark.parametrize(
    ("name", "cells", "values"),
    [
        ("Amount", ["1 250,50 kr", "99,00 kr"], [1250.5, 99]),
        ("a", ["R$ 1.250,50", "-R$ 3,00", "(R$ 4,00)"], [1250.5, -3, -4]),
        ("a", ["1\u202f250,5 zł", "99,- zł"], [1250.5, 99]),
        ("a", ["CHF 1\u2019250.50", "CHF 3.-"], [1250.5, 3]),
        ("a", ["₹1,23,456.50", "₹12,345"], [123456.5, 12345]),
        ("a", ["12.50", "3.00", "4"], [12.5, 3, 4]),
        ("a", ["12,50", "3,05"], [12.5, 3.05]),
        ("Amount", ["12,5", "7,25"], [12.5, 7.25]),
        ("a", ["4.5", "12.50"], [4.5, 12.5]),
        ("Price", ["3.1", "3.10"], [3.1, 3.1]),
        ("a", ["1e-05", "0.30000000000000004", "1.000000000000000056e-01"], [1e-5, 0.1 + 0.2, 0.1]),
        ("a", ["9007199254740993", "1"], [9007199254740993, 1]),
        ("Day", ["15.01.26", "03.02.26"], ["2026-01-15", "2026-02-03"]),
        ("Born", ["6/17/47", "11/25/85"], ["1947-06-17", "1985-11-25"]),
        ("DateOfBirth", [f"17-Jun-{(YEAR + 1) % 100}"], [f"{YEAR - 99}-06-17"]),
        ("a", ["1/15/2024 1:05 PM", "2/3/2024"], ["2024-01-15 13:05:00", "2024-02-03"]),
        (
            "a",
            ["Monday, January 15th, 2024", "3 Sept 2024", "2024-2-3"],
            ["2024-01-15", "2024-09-03", "2024-02-03"],
        ),
    ],
)
def test_what_is_certain_is_converted(column, name, cells, values):
    assert column(name, cells)[0] == values


@pytest.mark.parametrize(
    ("name", "cells", "note"),
    [
        ("Items", ["1,2", "3,10", "4"], "or a list"),
        ("a", ["1,2", "3,4"], "may be a list or have a decimal comma"),
        ("Tags", ["100,200", "4"], "looks like a label"),
        ("Version", ["3.1", "3.10", "3.9"], "may be a version"),
        ("Python", ["3.9", "3.10", "3.11"], "may be a version"),
        ("Release", ["1.10", "1.20", "2.00"], "looks like a label"),
        ("a", ["+4791234567", "+4798765432"], "looks like a label"),
        ("a", ["0.12345678901234567891", "1"], "more digits"),
        ("a", ["9007199254740993", "0.5"], "more digits"),
        ("a", ["5%", "0.05"], "mixes percentages"),
        ("a", ["5 boxes", "7 boxes"], "is not a number"),
        ("a", ["10²", "3"], "is not a number"),
        ("a", ["12E3", "7"], "is not a number"),
        ("Signed", [f"6/17/{(YEAR + 20) % 100}"], f"may be in {YEAR - 80} or {YEAR + 20}"),
        ("a", ["24-01-15", "24-02-03"], "day first or year first"),
        ("a", ["13/01/2024", "01/13/2024"], "no one order"),
        ("a", ["15/01/2024", "soon"], "'soon' on line 3 is not a date"),
        ("a", ["10.100.200.123", "192.168.100.200"], "looks like a label"),
        ("a", ["15. Januar 2026", "3. März 2026"], "English month names"),
        ("a", ["2024-01-15T10:00:00", "2024-01-15T10:00:00Z"], ""),
        ("a", ["1.2.10", "1.3.11"], ""),
        ("Version", ["10.11.12", "10.12.13"], ""),
    ],
)
def test_what_is_in_doubt_stays_text(column, name, cells, note):
    values, notes = column(name, cells)
    assert values == cells
    assert note in notes if note else not notes


def test_a_column_of_labels_does_not_settle_the_decimal_mark(read):
    assert read("Version;n\n3.1;1.234\n3.10;2.500\n")[0]["n"] == ["1.234", "2.500"]
    assert read("Rate;n\n3,1;1.234\n3,5;2.500\n")[0]["n"] == [1234, 2500]


@pytest.mark.parametrize(
    "text",
    [
        "Item,n\nTea,4\nMilk,5\nTotal,9\nExported by the till\n",
        "Item,n\nTea,4\nMilk,5\n\nTotal sales:,9\n,\nPrinted on May 5, 2026\nThanks,\n",
        "Item,n\nTea,4\nTea total,4\nMilk,5\nSubtotal,5\nGrand Total,9\n",
        "Item,n\nTotal,9\nTea,4\nMilk,5\n",
        "Item,n\nTea,4\nMilk,5\n,9\n",
        "Item,n\nTea,4\nMilk,5\nTotal,9\nAverage,4.5\n",
        "Item,n\nTea,4\nMilk,5\nSource: the till,\n",
        "Item,n\n,$\nTea,4\nMilk,5\n",
        "Item,n\nTea,4\nMilk,5\nTotal,9\nPrices include VAT, where due, of course\nChecked by,Ann\n",
        "Item,n\nTea,4\nMilk,5\nTotal,9\nAll totals are final\n",
        "Item,n\nTea,4\nMilk,5\n\nAll prices in EUR, with VAT\n",
        "Item,n\nTea,4\nItem,n\nMilk,5\n",
        "Account,123\nOwner,Ada\n\nItem,n\nTea,4\nMilk,5\n",
        "Sales\nBy item\nMay\nFinal\nItem;n\nTea;4\nMilk;5\n(2 rows)\n",
    ],
)
def test_rows_around_the_data_are_left_out_with_a_note(read, text):
    columns, notes = read(text)
    assert columns == {"Item": ["Tea", "Milk"], "n": [4, 5]}
    assert "is left out" in notes


@pytest.mark.parametrize(
    ("text", "name", "values"),
    [
        ("Amount\n12,5\n7,25\n", "Amount", [12.5, 7.25]),
        ("Sales\n\nx\n1.250,5\n7\n", "x", [1250.5, 7]),
        ("Name,Town\nAda\0,Reykjavik\n", "Name", ["Ada"]),
        ("Name\nSmith, Ann\nDoe, Jo\n", "Name", ["Smith, Ann", "Doe, Jo"]),
        ("Amount\n12,5\n7,25\nca. 3,5\n", "Amount", ["12,5", "7,25", "ca. 3,5"]),
        ("Name,Age,\nAda,unknown,ask\nBen,4,see\nCy,41,x\n", "Name", ["Ada", "Ben", "Cy"]),
        ("Name,Age\nAda,3\n\nBo,\nPage,\n", "Name", ["Ada", "Bo", "Page"]),
        ("Film,n\nJaws,3\nTotal Recall,4\nUp,\n", "n", [3, 4, None]),
        ("id,size\nA,XL\n1,2\n", "id", ["A", "1"]),
        ("| a | b |\n|---|---:|\n| x | 1 |\n", "b", [1]),
        ("Amount\nn/a\n5\n", "Amount", [None, 5]),
        ("Name\nAda\nSmith, Ben\nCy\n", "Name", ["Ada", "Smith, Ben", "Cy"]),
        ("Name,Age,\nAda,36,\nBen,unknown,ask him\nCy,41,\n", "Name", ["Ada", "Ben", "Cy"]),
        ("Name,Age,,\nAda,,new,call\nBen,41,,\n", "Name", ["Ada", "Ben"]),
        ("Name,Age,\nAda,unknown,new\nBen,41,\n", "column_3", ["new", None]),
        ("Firm,n\nShell,5\nBP,3\nTotal,4\n", "n", [5, 3, 4]),
        ("Firm,n\nShell,5\nTotal,4\nBP,3\nEni,\n", "n", [5, 4, 3, None]),
        ("Item,n\nTea,1\nMilk,2\nJam,3\nGreen tea in bags,\n", "n", [1, 2, 3, None]),
        ('a,b\nx,"see\n```\ncode\n```\n"\n', "b", ["see\n```\ncode\n```"]),
    ],
)
def test_no_row_of_data_is_lost(read, text, name, values):
    assert read(text)[0][name] == values


def test_a_last_row_that_may_be_a_total_is_pointed_out(read):
    assert "line 5 is the sum of the lines above" in read("Item,n\nTea,4\nMilk,5\nJam,2\nAll,11\n")[1]
    assert "does not add up" in read("Firm,n\nShell,5\nBP,3\nTotal,4\n")[1]


def test_a_very_long_cell_is_read(tmp_path):
    (tmp_path / "t.csv").write_text("a,b\n1," + "x" * 140_000)
    assert Tables(tmp_path).query_data("t.csv", "SELECT length(b) AS n FROM data") == "n\n140000"


@pytest.mark.parametrize("label", ["Gesamtergebnis", "Totalsumma", "总计"])
def test_totals_as_pivot_tables_name_them(read, label):
    assert read(f"Item,Amount\nTea,4\nMilk,5\n{label},9\n")[0]["Amount"] == [4, 5]


def test_a_row_after_the_total_is_pointed_out(read):
    assert "line 5 comes after the total" in read("Item,Amount\nTea,4\nMilk,5\nTotal,9\nRows,2\n")[1]


@pytest.mark.parametrize(
    ("name", "cells", "warning"),
    [
        ("a", ["R 1 250.50", "R 99.00"], "Sums and comparisons will be wrong"),
        ("Paid", ["RM1250", "RM99"], "Sums and comparisons will be wrong"),
        ("Hours", ["12:30", "1:15"], "Sums and comparisons will be wrong"),
        ("Date", ["15/01/2026 10:00 UTC", "03/02/2026 11:00 UTC"], "will not sort by date"),
        ("Date", ["Jan-26", "Feb-26"], "will not sort by date"),
    ],
)
def test_amounts_and_dates_that_stay_text_say_so(column, name, cells, warning):
    values, notes = column(name, cells)
    assert values == cells and warning in notes


def test_a_row_of_units_may_have_a_dash(read):
    assert read("Name,Amount,Qty\n,$,-\nAnn,1.5,3\nBo,2,4\n")[0]["Qty"] == [3, 4]
    assert read("Name,Amount,Qty\n,-,-\nAnn,1.5,3\nBo,2,4\n")[0]["Qty"] == [None, 3, 4]
