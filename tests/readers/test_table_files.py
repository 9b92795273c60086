"""Encodings, compression, size limits and pasted exports."""

import bz2
import gzip
import lzma
import re
import tomllib
import zipfile
from compression import zstd

import h5py
import numpy as np
import openpyxl
import polars as pl
import pytest
from sample_tables import (
    assert_reads_frame,
    make_frame,
    make_task,
    make_times,
    write_csv,
    write_lines,
)

import leeway
from leeway import InputError
from leeway.readers.tables import formats, limits

FRAME = make_frame([*range(0, 2400, 60)])
ODS_MIMETYPE = "application/vnd.oasis.opendocument.spreadsheet"


def add_modes(automatic, manual):
    return FRAME.with_columns(mode=pl.Series([automatic] * 30 + [manual] * 10))


def list_findings(source, task, kind):
    return [x.message for x in leeway.inspect(source, task=task).findings if x.kind == kind]


@pytest.mark.parametrize(
    ("encoding", "manual"),
    [
        ("cp1250", "Ręczny"),
        ("cp1251", "РУЧН"),
        ("gbk", "手动"),
        ("shift_jis", "手動"),
        ("shift_jis", "ﾏﾆｭｱﾙ"),
    ],
)
def test_code_page_is_taken_from_task_encoding_or_words(tmp_path, encoding, manual):
    path, rule = write_csv(tmp_path, add_modes("Auto", manual), encoding), f"mode != '{manual}'"
    with pytest.raises(InputError, match=r"not UTF-8, UTF-16 or Windows-1252 text.*encoding ="):
        leeway.read_log(path, make_task(valid="mode != 'Ручное управление'"))
    for task in (make_task(valid=rule), make_task(valid=rule, encoding=encoding)):
        log = leeway.read_log(path, task)
        assert (len(log), log.defect_counts) == (29, {"invalid": 10})


def test_windows_1252_byte_after_head_is_decoded(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "_HEAD_CHARACTERS", 100)
    frame = make_frame([*range(5000)]).with_columns(mode=pl.Series(["Auto"] * 4999 + ["Arrêt"]))
    path, rule = write_csv(tmp_path, frame, "cp1252"), "mode != 'Arrêt'"
    assert leeway.read_log(path, make_task(valid=rule)).defect_counts["invalid"] == 1
    with pytest.raises(InputError, match="not utf-8 text"):
        leeway.read_log(path, make_task(valid=rule, encoding="utf-8"))


def test_template_takes_encoding_and_writes_it(tmp_path):
    path = write_csv(tmp_path, FRAME.rename({"temp": "temp (ł)"}), "cp1250")
    task = leeway.Task(**tomllib.loads(leeway.inspect(path, encoding="cp1250").starting_task))
    assert task.encoding == "cp1250"
    assert_reads_frame(leeway.read_log(path, task), FRAME, 60)


@pytest.mark.parametrize("encoding", ["ansi-9", "base64", ""])
def test_unknown_encoding_is_refused(encoding):
    with pytest.raises(ValueError, match="not a text encoding"):
        make_task(encoding=encoding)


def test_text_in_valid_that_matches_no_cell_is_reported():
    task = make_task(valid="mode != 'MAN'")
    (message,) = list_findings(add_modes("Auto", "Manual"), task, "unmatched text")
    assert re.match(r"No cell of mode is 'MAN'.*'auto', 'manual'", message)


def test_text_in_valid_that_matches_in_any_file_is_not_reported():
    task, automatic = make_task(valid="mode != 'MAN'"), add_modes("Auto", "Auto")
    for other in (add_modes("Auto", "Man"), add_modes("Man", "Man")):
        assert not list_findings([automatic, other], task, "unmatched text")


@pytest.mark.parametrize(
    ("suffix", "codec"), {"gz": gzip, "bz2": bz2, "xz": lzma, "zst": zstd}.items()
)
def test_compressed_table_is_read_and_truncated_one_refused(tmp_path, suffix, codec):
    path, content = tmp_path / f"log.csv.{suffix}", codec.compress(FRAME.write_csv().encode())
    path.write_bytes(content)
    assert_reads_frame(leeway.read_log(path, make_task()), FRAME, 60)
    path.write_bytes(content[:-20])
    with pytest.raises(InputError, match="cannot be decompressed"):
        leeway.read_log(path, make_task())


def test_zip_is_read_with_one_table_and_refused_with_two(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "log.zip", "w") as archive:
        archive.writestr("export/log.csv", FRAME.write_csv())
        archive.writestr("__MACOSX/export/._log.csv", b"\0")
    assert_reads_frame(leeway.read_log(path, make_task()), FRAME, 60)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("other.csv", FRAME.write_csv())
    with pytest.raises(InputError, match="holds 2 files"):
        leeway.read_log(path, make_task())


@pytest.mark.parametrize("name", ["log.csv.gz", "log.zip", "log.xlsx"])
def test_file_that_expands_past_limit_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(limits, "MAX_EXPANDED_BYTES", 10**6)
    content = b"1,2,3\n" * 200_000
    if name.endswith(".gz"):
        (tmp_path / name).write_bytes(gzip.compress(content))
    else:
        with zipfile.ZipFile(tmp_path / name, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("log.csv", content)
    with pytest.raises(InputError, match="expands to over 1 MB"):
        leeway.read_log(tmp_path / name, make_task())


def test_array_past_limit_is_refused_unread(tmp_path):
    with h5py.File(tmp_path / "log.h5", "w") as file:
        file.create_dataset("observations", (10**10, 2), np.float32, chunks=True)
    with pytest.raises(InputError, match="'observations' is over 10,000 MB"):
        leeway.read_log(tmp_path / "log.h5", make_task())


def test_workbook_with_stray_cell_is_refused_but_stray_style_is_not(tmp_path):
    workbook, path = openpyxl.Workbook(), tmp_path / "log.xlsx"
    for row in (FRAME.columns, *FRAME.rows()):
        workbook.active.append(row)
    workbook.active["Z1048576"].number_format = "0.00"
    workbook.save(path)
    assert_reads_frame(leeway.read_log(path, make_task()), FRAME, 60)
    workbook.active["Z1048576"] = "x"
    workbook.save(path)
    with pytest.raises(InputError, match=r"row 1048576 and column 26 .* Delete the stray cells"):
        leeway.read_log(path, make_task())


def test_ods_with_stray_cell_is_refused(tmp_path):
    content = """<office:spreadsheet><table:table>
    <table:table-row table:number-rows-repeated="1048575"><table:table-cell/></table:table-row>
    <table:table-row><table:table-cell table:number-columns-repeated="25"/>
    <table:table-cell office:value-type="float" office:value="1"/></table:table-row>
    </table:table></office:spreadsheet>"""
    with zipfile.ZipFile(tmp_path / "log.ods", "w") as archive:
        archive.writestr("mimetype", ODS_MIMETYPE)
        archive.writestr("content.xml", content)
    with pytest.raises(InputError, match="row 1048576 and column 26"):
        leeway.read_log(tmp_path / "log.ods", make_task())


@pytest.mark.parametrize("times", [FRAME["time"], make_times(40)], ids=["seconds", "dates"])
@pytest.mark.parametrize(
    "second_header",
    [
        ["time", "temp", "target", "valve"],
        ["time", "valve", "target", "temp"],
        ["VALVE", "Time", "Temp", "Target"],
        ["site", "time", "temp", "target", "valve"],
    ],
    ids=",".join,
)
def test_pasted_exports_are_matched_by_column_name(tmp_path, times, second_header):
    frame = make_frame(times)
    second = frame[20:].with_columns(site=7).select(name.lower() for name in second_header)
    rows = [frame.columns, *frame[:20].rows(), ["Export 2"], second_header, *second.rows()]
    log = leeway.read_log(write_lines(tmp_path / "log.csv", rows), make_task())
    assert_reads_frame(log, frame, 60)


@pytest.mark.parametrize(
    "second_header",
    [["time", "valve", "target"], ["Zeit", "Ventil", "Soll", "Ist"], ["time;valve;target;temp"]],
    ids=",".join,
)
def test_pasted_export_with_other_columns_is_refused_by_row(tmp_path, second_header):
    rows = [FRAME.columns, *FRAME[:20].rows(), second_header, *FRAME[20:].rows()]
    with pytest.raises(InputError, match="row 22 is a second header"):
        leeway.read_log(write_lines(tmp_path / "log.csv", rows), make_task())
