"""Reading and checking jobs, which needs no model."""

import csv
import io
import json
import random
from dataclasses import replace

import pytest
from PIL import Image

from sdfast.batch.plan import plan_pictures
from sdfast.batch.rows import read_rows
from sdfast.errors import SdfastError

CLEAN = 'scribble,prompt,guidance,seed,guess_mode\ncat.png,"a café, wet",7.5,3,true\nin/dog.png,a dog,,,\n'
CAT = '{"scribble": "cat.png", "prompt": "a café, wet", "guidance": 7.5, "seed": 3, "guess_mode": true}'
DOG = '{"scribble": "in/dog.png", "prompt": "a dog"}'
SEMICOLONS = (
    "scribble;prompt;guidance;seed;guess_mode\ncat.png;a café, wet;7,5;3,0;TRUE\nin/dog.png;a dog;;;\n"
)


@pytest.fixture
def read(tmp_path):
    (tmp_path / "in").mkdir()
    for name in ("cat.png", "in/dog.png"):
        Image.new("L", (16, 16), len(name)).save(tmp_path / name)

    def read(text, name="jobs.csv", **flags):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return list(read_rows(tmp_path / name, flags))

    return read


def planned(rows, defaults=None):
    assert [row.error for row in rows] == [None] * len(rows)
    return [(picture.file, picture.request) for picture in plan_pictures(rows, defaults or {}, "weights")]


VARIANTS = {
    "semicolons.csv": SEMICOLONS,
    "tabs.tsv": SEMICOLONS.replace(";", "\t"),
    "excel-hint.csv": "sep=;\n" + SEMICOLONS,
    "quoted-decimal-comma.csv": CLEAN.replace("7.5", '"7,5"'),
    "bom.csv": "\ufeff" + CLEAN,
    "windows.CSV": CLEAN.replace("\n", "\r\n").replace("in/", "in\\"),
    "old-mac.csv": CLEAN.replace("\n", "\r"),
    "header-case.csv": CLEAN.replace("scribble,prompt", " Scribble ,PROMPT").replace(
        "guess_mode", "Guess Mode"
    ),
    "empty-rows.csv": "\n,,,,\n" + CLEAN.replace("\n", "\n\n,,,,\n  \n"),
    "title.csv": 'Scribble,,,,\nFor the 12" prints; March\n\n' + CLEAN,
    "title-with-commas.csv": "Cats, dogs, and more, 2, 3, 4;;;;\n" + SEMICOLONS,
    "spaces.csv": CLEAN.replace(',"', ', "').replace(",7.5,", ", 7.5 , "),
    "empty-columns.csv": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "short-rows.csv": CLEAN.replace(",,,\n", ""),
    "notes.csv": CLEAN.replace("guess_mode", "guess_mode,# notes").replace("true", "true,for Monday"),
    "remarks.csv": CLEAN.replace("guess_mode", "guess_mode,Notes,Comment").replace("true", "true,a,b"),
    "joined.csv": CLEAN.replace("in/", CLEAN.splitlines()[0] + "\nin/"),
    "fenced.csv": f"```csv\n{CLEAN}```\n",
    "full-width.csv": CLEAN.replace("7.5", "\uff17\uff0e\uff15"),
    "excel.csv": SEMICOLONS.replace("\n", "\r\n").encode("cp1252"),
    "excel-unicode.txt": SEMICOLONS.replace(";", "\t").replace("\n", "\r\n").encode("utf-16"),
    "big-endian.jsonl": f"\ufeff{CAT}\n{DOG}".encode("utf-16-be"),
    "fenced.jsonl": f"```\n{CAT}\n{DOG[:-1]},}}\n```",
    "array.json": f"[{CAT}, {DOG}]",
    "indented.json": json.dumps(json.loads(f"[{CAT}, {DOG}]"), indent=2),
    "clean.jsonl": f"{CAT}\n{DOG}",
    "bom.JSONL": f"\ufeff{CAT}\r\n\r\n{{}}\r\n{DOG}\r\n",
    "title.ndjson": f"[draft] March's jobs\n{CAT},\n# later\n{DOG}\n",
    "text.jsonl": CAT.replace("7.5", '"7,5"').replace("guess_mode", "Guess-Mode") + f"\n{DOG}",
    "remarks.jsonl": f'{CAT}\n{DOG[:-1]}, "id": 7, "tags": ["pet"]}}',
    "blanks.jsonl": f'{CAT}\n{DOG[:-1]}, "seed": null, "guidance": ""}}',
}


@pytest.mark.parametrize("name", VARIANTS)
def test_ordinary_variants_give_the_clean_files_pictures(read, name):
    clean = planned(read(CLEAN))
    assert [(r.prompt, r.guidance, r.guess_mode) for _, r in clean] == [
        ("a café, wet", 7.5, True),
        ("a dog", 9, False),
    ]
    assert planned(read(VARIANTS[name], name)) == clean


@pytest.mark.parametrize("mark", ",.' \u00a0\u202f")
def test_a_seed_may_have_thousands_separators(read, mark):
    rows = read(f"scribble;seed\ncat.png;4{mark}000{mark}000\ncat.png;1{mark}234\n")
    assert [request.seed for _, request in planned(rows)] == [4_000_000, 1234]


def test_how_spaces_and_accents_are_stored_does_not_change_a_seed(read):
    texts = ("a wet café", "a\u00a0wet  cafe\u0301", "a dry café")
    seeds = [planned(read(f"scribble,prompt\ncat.png,{text}"))[0][1].seed for text in texts]
    assert seeds[0] == seeds[1] != seeds[2]


def test_any_prompt_survives_any_separator(read):
    draw = random.Random(0)
    prompts = ["a" + "".join(draw.choices(',;\t|"\n \\#é\u2028', k=8)) + "z" for _ in range(30)]
    for separator in ",;\t|":
        text = io.StringIO()
        csv.writer(text, delimiter=separator).writerows(
            [("scribble", "prompt")] + [("cat.png", p) for p in prompts]
        )
        assert [row.fields["prompt"] for row in read(text.getvalue())] == prompts
    text = "\n".join(json.dumps({"scribble": "cat.png", "prompt": p}, ensure_ascii=False) for p in prompts)
    assert [row.fields["prompt"] for row in read(text, "jobs.jsonl")] == prompts


def test_a_row_wins_over_flags_and_flags_over_the_model(read):
    rows = read("scribble,steps\ncat.png,3\ncat.png,\n", steps="5", size="64")
    requests = [request for _, request in planned(rows, {"steps": 7, "size": 128, "guidance": 2})]
    assert [(r.steps, r.size, r.guidance) for r in requests] == [(3, 64, 2), (5, 64, 2)]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("lost.png,a cat,1", "No such file"),
        ("jobs.csv,a cat,1", "not a PNG"),
        ("in,a cat,1", "not a file"),
        ("ca\0t.png,a cat,1", "cannot read"),
        (",a cat,1", "scribble is missing"),
        ("cat.png,a cat,many", "seed should be"),
        ("cat.png,a cat,1.000", "ambiguous"),
        ("cat.png,a cat, a hat,1", "under no heading"),
        ('cat.png,"a cat,1', "stray quote"),
        ("cat.png,(a cat:900),1", "weight"),
        pytest.param("cat.png," + "a" * 200_000, "huge cell", id="huge"),
    ],
)
def test_a_bad_row_has_its_line_and_cause_and_spares_the_others(read, row, cause):
    rows = read(f'Title\nscribble,prompt,seed\ncat.png,"two\nlines",1\n\n{row}\ncat.png,b,2\ncat.png,"c",3\n')
    assert [(row.line, row.error is None) for row in rows] == [(3, True), (6, False), (7, True), (8, True)]
    assert cause in rows[1].error


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (DOG[:-1], "not valid JSON"),
        ('["cat.png"]', "should be an object"),
        (DOG.replace("prompt", "promt"), "did you mean prompt"),
        (DOG.replace("prompt", "Scribble"), "given twice"),
        ('{"scribble": 7}', "scribble should be"),
        ('{"scribble": "cat.png", "guidance": NaN}', "guidance"),
        ('{"scribble": "cat.png", "prompt": "\\ud800"}', "Unicode"),
        pytest.param("[" * 100_000, "nested", id="deep"),
    ],
)
def test_a_bad_json_line_spares_the_others(read, line, cause):
    rows = read(f"{CAT}\n\n{line}\n{DOG}\n", "jobs.jsonl")
    assert [(row.line, row.error is None) for row in rows] == [(1, True), (3, False), (4, True)]
    assert cause in rows[1].error


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("jobs.csv", "", "no header row"),
        ("jobs.csv", "cat.png,a cat\n", "column named scribble"),
        ("jobs.csv", "scribble,prompt\n", "no jobs"),
        (
            "jobs.csv",
            "Title\nscribble,promt\ncat.png,a\n",
            "line 2: unknown column 'promt': did you mean prompt",
        ),
        ("jobs.csv", "scribble,Negative\n", "did you mean negative_prompt"),
        ("jobs.csv", "scribble,seed,Seed\n", "seed is given twice"),
        ("jobs.xlsx", "PK", "saved as CSV"),
        ("jobs.json", f"\n[\n{CAT},\n{DOG[:-1]} 7}}\n]", "not valid JSON: .* line 4"),
    ],
)
def test_a_file_that_cannot_be_understood_is_refused_with_the_cause(read, name, text, cause):
    with pytest.raises(SdfastError, match=cause):
        read(text, name)


def test_a_bad_job_in_a_json_document_has_its_line(read):
    rows = read(f'[\n{CAT},\n\n{{\n"scribble": 7}},\n{DOG}\n]', "jobs.json")
    assert [(row.line, row.error is None) for row in rows] == [(2, True), (4, False), (6, True)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_no_short_text_is_taken_for_another_encoding(read, encoding):
    for prompt in ("\u20ac5 ñandú", "é", "\u201cGröße\u201d \u2013 ½"):
        assert read(f"scribble,prompt\ncat.png,{prompt}".encode(encoding))[0].fields["prompt"] == prompt


def test_a_sketch_is_found_however_its_accents_are_stored(read, tmp_path):
    (tmp_path / "cat.png").rename(tmp_path / "cafe\u0301.png")
    assert read("scribble\ncafé.png")[0].error is None


def test_a_sketch_may_have_the_longest_name(tmp_path):
    Image.new("L", (16, 16)).save(tmp_path / f"{'a' * 250}.png")
    (tmp_path / f"{'a' * 250}.txt").write_text("a cat")
    assert [request.prompt for _, request in planned(list(read_rows(tmp_path, {})))] == ["a cat"]


def test_newer_settings_count_only_when_they_are_given(read):
    files = [
        planned(read(f"scribble,sampler,Schedule,Clip skip\ncat.png,euler,{cells}"))[0][0]
        for cells in (",", "Default,", "Karras,", ",2")
    ]
    assert files[0] == files[1] and len(set(files)) == 3


def test_a_bad_flag_is_one_error(read):
    with pytest.raises(SdfastError, match="steps should be"):
        read(CLEAN, steps="0")


def test_a_folder_takes_prompts_from_text_files_and_then_the_flag(tmp_path):
    for name in ("10.png", "2.JPG", "~3.webp", "11.jfif"):
        Image.new("L", (16, 16)).save(tmp_path / name)
    (tmp_path / "4.svg").write_text("<svg/>")
    (tmp_path / "2.txt").write_text("a cat\r\n", "utf-16")
    (tmp_path / "._2.JPG").write_text("a Mac's leftovers")
    (tmp_path / "old.png").mkdir()

    rows = list(read_rows(tmp_path, {"prompt": "a dog"}))
    assert [(row.source, row.fields["prompt"]) for row in rows if not row.error] == [
        ("2.JPG", "a cat"),
        ("10.png", "a dog"),
        ("11.jfif", "a dog"),
        ("~3.webp", "a dog"),
    ]
    assert "not a PNG" in rows[1].error
    assert "write one in 10.txt" in list(read_rows(tmp_path, {}))[2].error


def test_equal_rows_are_separate_jobs_with_seeds_of_their_own(read):
    pictures = planned(
        read("scribble,seed,count\ncat.png,,\ncat.png,,\ncat.png,5,2\ncat.png,5,\ncat.png,6,\n")
    )
    assert len({file for file, _ in pictures}) == 6
    seeds = [request.seed for _, request in pictures]
    assert seeds[0] != seeds[1]
    assert seeds[2:] == [5, 6, 5, 6]


def test_names_and_seeds_stay_as_earlier_releases_gave_them(read, tmp_path):
    (tmp_path / "dot.bmp").write_bytes(
        bytes.fromhex("424d1e000000000000001a0000000c00000001000100010018000000ff00")
    )
    settings = {"added_prompt": "", "negative_prompt": "", "size": 64, "steps": 20, "guidance": 9}
    rows = read("scribble,prompt,seed\ndot.bmp,a café,\ndot.bmp,a café,7\n", **settings)
    earlier = [replace(each, id=each.earlier_id).file for each in plan_pictures(rows, {}, "weights")]
    assert earlier == ["dot-313353426-c8988e164c6a.png", "dot-7-77cc797eb4f3.png"]
