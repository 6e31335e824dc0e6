"""Tables of labels, as people save them."""

from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from helpers import folders, quick

from outheads import image_dls
from outheads.cli import main
from outheads.data.corpus import choose_task
from outheads.sources import paths
from outheads.sources.layouts import list_source
from outheads.sources.options import Options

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
        with pytest.warns(UserWarning, match="(?s)is not UTF-8, and was read as cp1252.*labels.csv"):
            assert last_label(label, "cp1252", plain_rows=plain_rows) == label


@pytest.mark.parametrize(("label", "encoding"), [("кошка", "cp1251"), ("légère", "mac-roman"), ("猫", "shift-jis")])
def test_other_legacy_encodings_are_never_read_silently(label, encoding):
    with pytest.warns(UserWarning, match="(?s)is not UTF-8.*save it as UTF-8.*labels.csv"):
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
    with pytest.warns(UserWarning, match="(?s)Left out.*test.csv"):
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
    Path("data/scans/005.png").write_text("<html>", encoding="utf-8")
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


def labelled(cells, **options):
    """The first labels of a table whose column of labels repeats `cells`, and its task."""
    listing = list_source(TABLE.assign(grade=(cells * 24)[:24]), Options(images="data", **options))
    return [e.label for e in listing.examples[: len(cells)]], choose_task(listing, options.get("task")).name


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("cells", "labels", "task"),
    [
        (["a|b", "a", ""], ["a|b", "a", ""], "multilabel"),
        (["a; b", "a", "b"], ["a|b", "a", "b"], "multilabel"),
        (["['a, x', 'b']", '["b"]', "[]"], ["a, x|b", "b", ""], "multilabel"),
        ([["a", "b"], np.array(["b", "c"]), ("a",)], ["a|b", "b|c", "a"], "multilabel"),
        ([["a"], ["b"]], ["a", "b"], "classes"),
        ([[0, 1, 1], [1, 0, 0]], ["1|2", "0"], "multilabel"),
        (["0 5", "5", "12"], ["0|5", "5", "12"], "multilabel"),
        (["1,2,3", "1,2", "3"], ["1|2|3", "1|2", "3"], "multilabel"),
        (["[0, 10]", "[10, 20]"], ["[0, 10]", "[10, 20]"], "classes"),
        (["tench, Tinca", "goldfish"], ["tench, Tinca", "goldfish"], "classes"),
        (["EU", "NA", "SA"], ["EU", "NA", "SA"], "classes"),
        (["-", "=", "x"], ["-", "=", "x"], "classes"),
        (["Aa", "AA", "aa", "HER2+", "HER2-"], ["Aa", "AA", "aa", "HER2+", "HER2-"], "classes"),
        (["500", "1,000", "2,000"], ["500", "1,000", "2,000"], "classes"),
        (["0,5", "1", "1,5"], ["0.5", "1", "1.5"], "classes"),
        ([f"{i},125" for i in range(12)], [f"{i}.125" for i in range(12)], "regression"),
        ([f"{i + 1},000.5" for i in range(12)], [f"{i + 1}000.5" for i in range(12)], "regression"),
        ([i + 0.5 for i in range(23)] + [1e-5], [f"{i}.5" for i in range(23)] + ["1e-05"], "regression"),
    ],
)
def test_kinds_of_label(cells, labels, task):
    assert labelled(cells) == (labels, task)


def test_the_task_that_is_asked_for_wins():
    assert labelled(["1,2", "", "2"], task="multilabel")[0] == ["1|2", "", "2"]
    assert labelled(["a|b", "a"], task="classes") == (["a|b", "a"], "classes")
    with pytest.raises(ValueError, match='say task="multilabel".*task="classes"'):
        labelled(["haze road", "haze", "road"])
    assert labelled(["haze road", "haze", "road"], task="classes")[1] == "classes"
    assert labelled(["golden retriever", "retriever", "pug"])[1] == "classes"
    assert labelled(["haze road", "haze", "road"], task="multilabel")[0] == ["haze|road", "haze", "road"]
    dls = image_dls(TABLE.assign(age=range(40, 64)), images="data", label_col="age", task="regression")
    assert dls.valid.one_batch()[1].flatten().tolist() == [40 + NAMES.index(Path(i).stem) for i in dls.valid_ds.ids]


def test_each_part_of_a_list_has_one_spelling():
    with pytest.warns(UserWarning, match="'edema' as 'Edema'"):
        assert labelled(["Edema|Mass", "Edema", "Mass|edema"])[0] == ["Edema|Mass", "Edema", "Mass|Edema"]


def test_what_could_be_read_two_ways_is_refused_with_a_cure():
    with pytest.raises(ValueError, match=r"if 'NA' is a class, say classes=\['AP', 'NA', 'PA'\]"):
        labelled(["AP", "NA", "PA"])
    assert labelled(["AP", "NA", "PA"], classes=["AP", "NA", "PA"])[0] == ["AP", "NA", "PA"]
    with pytest.raises(ValueError, match="whether the comma in 1,234 marks decimals"):
        labelled(["1,234", "2,500"], task="regression")
    with pytest.warns(UserWarning, match="has 1,2, which is read as one number"):
        assert labelled(["1,2", "1", "2"])[0] == ["1.2", "1", "2"]
    long = pd.concat([TABLE, TABLE[:1].assign(grade="2")])
    with pytest.raises(ValueError, match='say task="multilabel"'):
        read(long, images="data")
    assert ("train", "000.png", "p0", "10|2") in read(long, images="data", task="multilabel")


def test_columns_of_flags():
    table = TABLE.drop(columns="grade").assign(person=[1, 0, 0] * 8, cat=[0, 1, 0] * 8, dog=[0, 0, 1] * 8)

    def first(table, **options):
        listing = list_source(table, Options(images="data", **options))
        return [e.label for e in listing.examples[:3]], listing.task

    assert first(table) == first(table.replace(0, -1)) == (["person", "cat", "dog"], None)
    assert first(table.assign(cat=[1, 1, 0] * 8)) == (["person|cat", "cat", "dog"], "multilabel")
    assert (
        first(table, label_col="cat,dog")
        == first(table, label_col=["cat", "dog"])
        == (["", "cat", "dog"], "multilabel")
    )
    assert first(table.assign(target=[1, 1, 0] * 8)) == (["1", "1", "0"], None)
    with pytest.raises(ValueError, match="-1 beside 0 and 1"):
        first(table.assign(cat=[-1, 1, 0] * 8))


@pytest.mark.parametrize(
    "name", ["patient_num", "id_patient", "Patient #", "MRN", "SubjID", "case", "Study ID", "anon_patient_key", "pt_no"]
)
def test_names_for_the_patient(name):
    table = TABLE.rename(columns={"patient_id": name}).assign(patient_age=range(24))
    assert read(table, images="data") == CLEAN


def test_a_patient_wins_over_a_lesion_and_any_identifier_is_kept_whole():
    assert read(TABLE.rename(columns={"patient_id": "mrn"}).assign(lesion_id=range(24)), images="data") == CLEAN
    table = TABLE.rename(columns={"patient_id": "horse_id"})
    assert read(table, images="data") == read(table, images="data", groups="horse_id") == CLEAN


def test_namesakes_take_linear_time(monkeypatch):
    names = [f"p{i}/front.png" for i in range(300)]
    for name in names:
        Path("deep/scans", name).parent.mkdir(parents=True)
        Path("deep/scans", name).touch()
    calls = []
    monkeypatch.setattr(paths, "folded", lambda name: calls.append(name) or name.casefold())
    listing = list_source(pd.DataFrame({"path": names, "label": ["a", "b"] * 150}), Options(images="deep"))
    assert [e.image for e in listing.examples] == [Path("deep/scans", name) for name in names]
    assert len(names) < len(calls) < 20 * len(names)


def test_a_stray_cell_does_not_fill_the_memory():
    book = openpyxl.Workbook()
    book.active["A1"], book.active["XFD9000"] = "file", "stray"
    book.save("labels.xlsx")
    with pytest.raises(ValueError, match="labels.xlsx: it spans over 100,000,000 cells"):
        read("labels.xlsx")
