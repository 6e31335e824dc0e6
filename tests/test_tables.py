"""Tables of labels, as people save them."""

from pathlib import Path

import pandas as pd
import pytest
from helpers import folders, quick

from outheads import image_dls
from outheads.cli import main
from outheads.data.options import Options
from outheads.data.sources.layouts import list_source

NAMES = [f"{i:03}" for i in range(23)] + ["Zoë"]
TABLE = pd.DataFrame(
    {
        "file": [f"{name}.png" for name in NAMES],
        "patient_id": [f"p{i // 2}" for i in range(24)],
        "grade": ["10", "2"] * 12,
    }
)
CLEAN = {("train", *row) for row in TABLE.itertuples(index=False)}
CSV = TABLE.to_csv(index=False, lineterminator="\n")


@pytest.fixture(autouse=True)
def _images(_isolated):
    for path, name in zip(sorted(folders("data", ["scans"], n=24).glob("*/*")), NAMES, strict=True):
        path.rename(path.with_stem(name))


def read(source, **options):
    splits = list_source(source, Options(**options)).splits
    return {(split, e.image.name, e.group, e.label) for split, part in splits.items() for e in part if e.image.exists()}


def saved(text, name="labels.csv", encoding="utf-8"):
    (path := Path("data", name)).write_bytes(text.encode(encoding))
    return path


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        CSV.replace(",", ";"),
        CSV.replace(",", "\t").replace("\n", "\r\n"),
        CSV.replace(",", " , "),
        "sep=;\n" + CSV.replace(",", ";"),
        "Knee study,,\nExported,2024-05-01,by hand\n\n" + CSV.replace("\n", "\n,,\n"),
        CSV + CSV,
        CSV.replace(".png", ""),
        CSV.replace(".png", "").replace("\n00", "\n").replace("\n0", "\n").replace("\n,", "\n0,"),
        CSV.replace("\n", "\nC:\\Users\\me\\Scans\\", 24),
        CSV.replace(".png", ".PNG").replace("ë", "e\u0308"),
        CSV.replace(",2\n", ",2.0\n", 3),
        CSV.replace(",10\n", ",1E+01\n").replace(",2\n", ",２\n", 1),
        TABLE.assign(split="").to_csv(index=False),
        TABLE.to_csv(),
        TABLE.iloc[:, ::-1].to_csv(index=False, quoting=1),
    ],
    ids=range(16),
)
def test_ways_of_typing_a_table(text):
    assert read(saved(text)) == read("data") == CLEAN


@pytest.mark.filterwarnings("ignore:.*was read as cp1252")
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_encodings(encoding):
    assert read(saved(CSV, encoding=encoding)) == CLEAN


WESTERN = ["Zoë", "légère", "größe", "año", "œdème", "5µm", "37°", "±1", "€5", "“mild”", "I–II", "É", "cm²", "ÉLEVÉ…"]


def last_label(label, encoding, *, mark="", plain_rows=0):
    path = saved(f"{mark}file,label\r\n" + "000.png,none\r\n" * plain_rows + f"001.png,{label}\r\n", encoding=encoding)
    return list_source(path).splits["train"][-1].label


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("plain_rows", [0, 600])
@pytest.mark.parametrize(
    ("encoding", "mark"), [("utf-8", ""), ("utf-8", "\ufeff"), ("utf-16-le", "\ufeff"), ("utf-16-be", "\ufeff")]
)
def test_unicode_is_read_exactly_and_without_a_warning(encoding, mark, plain_rows):
    for label in [*WESTERN, "cat", "猫", "кошка", "Łódź", "قطة"]:
        assert last_label(label, encoding, mark=mark, plain_rows=plain_rows) == label


@pytest.mark.parametrize("plain_rows", [0, 600])
def test_excels_windows_1252_is_read_exactly_with_a_warning(plain_rows):
    for label in WESTERN:
        with pytest.warns(UserWarning, match="labels.csv is not UTF-8, and was read as cp1252"):
            assert last_label(label, "cp1252", plain_rows=plain_rows) == label


@pytest.mark.parametrize(("label", "encoding"), [("кошка", "cp1251"), ("légère", "mac-roman"), ("猫", "shift-jis")])
def test_other_legacy_encodings_are_never_read_silently(label, encoding):
    with pytest.warns(UserWarning, match="labels.csv is not UTF-8.*save it as UTF-8"):
        last_label(label, encoding)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_without_its_mark_is_refused(encoding):
    with pytest.raises(ValueError, match="labels.csv: .*without a byte order mark.*should be UTF-8"):
        read(saved(CSV, encoding=encoding))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_an_empty_file_is_called_empty(encoding):
    with pytest.raises(ValueError, match="labels.csv: it has no rows"):
        read(saved("", encoding=encoding))


def test_workbooks_and_dataframes():
    numbers = TABLE.assign(file=[*range(23), "Zoë"], grade=[10.0, 2.0] * 12)
    with pd.ExcelWriter("labels.xlsx") as book:
        pd.DataFrame({"note": ["graded twice"], "by": ["x"]}).to_excel(book, sheet_name="About")
        numbers.to_excel(book, sheet_name="Grades", startrow=3, startcol=1, index=False)
    for source in ("labels.xlsx", numbers, numbers.set_index("file"), TABLE.astype("category")):
        assert read(source, images="data/scans") == CLEAN


def test_grades_keep_their_order():
    assert list(image_dls(TABLE, images="data").vocab) == ["2", "10"]
    words = pd.Categorical(["none", "mild"] * 12, ["none", "mild"], ordered=True)
    assert list(image_dls(TABLE.assign(grade=words), images="data").vocab) == ["none", "mild"]


def test_letter_case_makes_no_new_class_of_a_word():
    table = TABLE.assign(grade=["mild", "Mild", "mild", "A", "a", "a"] * 4)
    assert list_source(table, Options(images="data")).classes == ["A", "a", "mild"]


def test_kaggles_layout():
    root = folders("kaggle", ["train_images", "test_images"], n=6)
    (root / "train.csv").write_text("id_code,diagnosis\n" + "".join(f"{i},{i % 2}\n" for i in range(6)))
    (root / "test.csv").write_text("id_code\n0\n1\n")
    (root / "sample_submission.csv").write_text("id_code,diagnosis\n0,0\n1,0\n")
    with pytest.warns(UserWarning, match="Left out test.csv"):
        listings = [list_source(root), list_source(root / "train.csv"), list_source("aptos", Options(images=root))]
    for listing in listings:
        found = [(e.image, e.label) for part in listing.splits.values() for e in part]
        assert found == [(root / "train_images" / f"{i}.png", str(i % 2)) for i in range(6)]


def test_splits_from_a_column_or_from_several_tables():
    expected = {("test" if name >= "020" else "train", name, *rest) for _, name, *rest in CLEAN}
    assert read(table := TABLE.assign(Set=["Training"] * 20 + ["TEST"] * 4), images="data") == expected
    assert read(table, images="data", split_col=False) == CLEAN
    flagged = list_source(TABLE.assign(is_valid=[False] * 20 + [True] * 4), Options(images="data"))
    assert len(flagged.splits["valid"]) == 4
    TABLE[:20].to_csv("data/train.csv", index=False)
    TABLE[20:].to_csv("data/test.csv", index=False)
    assert read("data") == expected


def test_columns_can_be_named():
    table = TABLE.set_axis(["a", "b", "c"], axis=1)
    with pytest.raises(ValueError, match=r"\['b', 'c'\] holds the classes. Name it with label_col"):
        read(table, images="data")
    assert read(table, images="data", label_col="C", groups="b") == CLEAN
    assert read(saved(CSV.split("\n", 1)[1]), label_col="3", groups="2") == CLEAN
    assert {row[2] for row in read(TABLE, images="data", groups=False)} == {None}
    with pytest.raises(ValueError, match="Did you mean 'grade'"):
        read(TABLE, images="data", label_col="grades")


def test_a_patient_on_both_sides_is_refused():
    with pytest.raises(ValueError, match="'p10' is in both train and test"):
        image_dls(TABLE.assign(split=["train"] * 21 + ["test"] * 3), images="data")


def test_bad_rows_are_all_named_or_skipped():
    path = saved(CSV.replace("p0,10", "p0,").replace("p1,2", "p1,N/A") + "004.png,p2,2\n")
    with pytest.raises(
        ValueError, match=r"(?s)3 of the rows.*row 2: it has no value for grade.*row 5.*004.png: its rows"
    ):
        read(path)
    with pytest.warns(UserWarning, match="Skipped 3"):
        assert read(path, skip_broken=True) == {row for row in CLEAN if row[1][:3] not in ("000", "003", "004")}


def test_a_total_is_passed_over_and_a_stray_word_is_not():
    with pytest.warns(UserWarning, match="Passed over row 26"):
        assert read(saved(CSV + "Total,,144\n")) == CLEAN
    with pytest.raises(ValueError, match="row 2: its class is 'about 10'"):
        read(saved(CSV.replace("p0,10", "p0,about 10")))


def test_missing_and_broken_files_are_named_together_or_skipped():
    Path("data/scans/000.png").unlink()
    Path("data/scans/005.png").write_text("<html>")
    with pytest.raises(ValueError, match="Cannot read 2") as error:
        image_dls(saved(CSV))
    assert "000.png: it is missing" in str(error.value) and "005.png: it is empty, or not" in str(error.value)
    with pytest.warns(UserWarning, match="Skipped 2"):
        dls = image_dls("data", skip_broken=True)
    assert dls.summary().sum(axis=1).to_dict() == {"2": 11, "10": 11}
    grades = dict(zip(TABLE["file"], TABLE["grade"], strict=True))
    assert all(grades[Path(e.id).name] == e.label for dl in dls.loaders for e in dl.dataset.items)


def test_class_folders_beside_a_table_of_something_else():
    root = folders("pets", ["cats", "dogs"])
    (root / "costs.csv").write_text("item,price\nfood,3\n")
    (root / "ages.csv").write_text("file,age\ncats/0.png,3\ndogs/0.png,7\n")
    with pytest.warns(UserWarning, match="classes are the folders' names"):
        assert list_source(root).classes == ["cats", "dogs"]


def test_compare_and_the_shell_take_tables(capsys):
    path = saved(CSV.replace("grade", "KL").replace("patient_id", "who"))
    study = quick(path, label_col="KL", groups="who", metric="kappa", per_class=None, epochs=1, seeds=1)
    assert "class 'KL', group 'who'" in study.description and set(study.runs["status"]) == {"ok"}
    assert main(["train", str(path), "--label-col", "KL", "--groups", "who", "--epochs", "1", "--no-flip"]) == 0
    assert "split by group" in (printed := capsys.readouterr().err) and "mirroring" not in printed
