import datetime
import zipfile

import openpyxl
import pytest

from tests.reading import examples, read
from trl_ext import InputError
from trl_ext.data.files import limits
from trl_ext.data.files.number_formats import shown
from trl_ext.data.problems import RowError
from trl_ext.data.sources import has_splits

HEADER = ["prompt", "answer"]


def workbook(folder, change=lambda book: None, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title.removeprefix("hidden_"))
        sheet.sheet_state = "hidden" if title.startswith("hidden_") else "visible"
        for row in rows:
            sheet.append(row)
    change(book)
    book.save(folder / "a.xlsx")
    return folder / "a.xlsx"


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (0.1 + 0.2, "General", "0.3"),
        (-1e-5, "General", "-0.00001"),
        (1.5e20, "General", "1.5E+20"),
        (42, "@", "42"),
        (7, "000", "007"),
        (2.5, "0", "3"),
        (-2.5, "0", "-3"),
        (1.005, "0.00", "1.01"),
        (-0.001, "0.00", "0.00"),
        (0.285, "0%", "29%"),
        (1.5, "0.0#", "1.5"),
        (1234.5, '"$"#,##0.00', "$1,234.50"),
        (-1234.5, "$#,##0.00", "-$1,234.50"),
        (-1234.5, r'"$"#,##0.00_);[Red]\("$"#,##0.00\)', "($1,234.50)"),
        (0, r'_("$"* #,##0_);_("$"* \(#,##0\);_("$"* "-"_);_(@_)', "$-"),
        (1234.5, r"#,##0.00\ [$€-407]", "1,234.50 €"),
        (12, '0" kg; net"', "12 kg; net"),
        (1_250_000, '0.0,,"M"', "1.3M"),
        (12345678, "000-00-0000", "012-34-5678"),
        (99999, "0.00E+00", "1.00E+05"),
        (0.00123, "0.0E+0", "1.2E-3"),
        (0.5, "# ?/?", "1/2"),
        (2.25, r"#\ ?/8", "2 2/8"),
    ],
)
def test_a_number_under_its_format(value, number_format, text):
    assert shown(value, number_format) == text


def test_a_workbook_gives_what_its_sheet_shows(tmp_path, caplog):
    def change(book):
        book["data"]["B4"].number_format = '"$"#,##0.00'
        book["data"].merge_cells("A4:A5")
        book["data"]["XFD5"].number_format = "0"

    data = [["Quiz"], [], ["Prompt", "Answer"], ["Cost?", 1234.5], [None, True], ["Sum?", 42]]
    rows = examples(workbook(tmp_path, change, notes=[["Read me"]], data=data), "prompt")
    assert [tuple(row.values()) for row in rows] == [("Cost?", "$1,234.50"), ("Cost?", "TRUE"), ("Sum?", "42")]
    assert "skipped 1 row above the header" in caplog.text


@pytest.mark.parametrize("task", ["sft", "prompt"])
@pytest.mark.parametrize("cell", [datetime.datetime(2024, 1, 2), "#N/A"])
def test_a_date_or_an_error_is_not_passed_off_as_text(cell, task, tmp_path):
    with pytest.raises(RowError, match="row 1.*make it text"):
        read(workbook(tmp_path, data=[HEADER, ["a half", cell]]), task)


@pytest.mark.parametrize(
    ("cell", "value", "number_format", "words"),
    [
        ("B2", "=1+1", "General", "B2: its formula has never been calculated"),
        ("B2", 5, "[>100]0;0.0", "B2: the number format"),
        ("XFD1", "stray", "General", "XFD1: it is past the limit of 2,000 columns"),
    ],
)
def test_a_cell_that_cannot_be_read_is_named(cell, value, number_format, words, tmp_path):
    def change(book):
        book["data"][cell] = value
        book["data"][cell].number_format = number_format

    with pytest.raises(InputError, match=words):
        read(workbook(tmp_path, change, data=[HEADER, ["q", "a"]]), "prompt")


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ('<row r="4000000000"/>', "more rows than a sheet can hold"),
        ("<row><c/><c/></row>" * 1000, "over 1,000 empty cells"),
        ("<row><c/></row>" * 200_000, "unpacks to over 100 times"),
    ],
    ids=["far", "long", "packed"],
)
def test_a_sheet_of_empty_cells_is_refused(rows, words, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "EMPTY_CELLS", 1000)
    with (
        zipfile.ZipFile(workbook(tmp_path, data=[HEADER, ["q", "a"]])) as whole,
        zipfile.ZipFile(tmp_path / "b.xlsx", "w", zipfile.ZIP_DEFLATED) as padded,
    ):
        for name in whole.namelist():
            padded.writestr(name, whole.read(name).replace(b"</sheetData>", f"{rows}</sheetData>".encode()))
    with pytest.raises(InputError, match=words):
        read(tmp_path / "b.xlsx", "prompt")


def with_sheets(folder, titles):
    return workbook(folder, **{title: [HEADER, [title, "a"]] for title in titles.split()})


@pytest.mark.parametrize(
    ("titles", "split", "chosen"),
    [
        ("test train", None, "train"),
        ("Test Train", "test", "Test"),
        ("training eval", "test", "eval"),
        ("test data", None, "data"),
        ("train_old train", None, "train"),
        ("train1 test train2", None, "train1 train2"),
        ("hidden_old data", None, "data"),
        ("hidden_old data", "old", "hidden_old"),
        ("test", None, "test"),
    ],
)
def test_the_sheet_that_is_read(titles, split, chosen, tmp_path):
    assert [row["prompt"] for row in examples(with_sheets(tmp_path, titles), "prompt", split=split)] == chosen.split()


@pytest.mark.parametrize("titles", ["May June", "hidden_train test", "test validation", "data test_cases"])
def test_a_choice_of_sheets_is_asked_about(titles, tmp_path):
    with pytest.raises(InputError, match="not clear which to read.*--split"):
        read(with_sheets(tmp_path, titles), "prompt")


def test_a_workbook_with_a_test_sheet_is_evaluated_on_that(tmp_path):
    from trl_ext.trainers.data_arguments import DataArguments

    path = str(with_sheets(tmp_path, "train test"))
    source = DataArguments([path], eval_dataset_name=path).load_named_eval()
    assert [row["prompt"] for _, _, row in source.rows()] == ["test"]
    assert not has_splits(str(with_sheets(tmp_path, "data")))
