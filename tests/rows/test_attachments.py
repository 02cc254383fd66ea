import io
import os

import pytest
from pypdf import PdfWriter

from turnmill.errors import InputError
from turnmill.media import Media
from turnmill.rows import load_attachments


def pdf(password=None):
    writer = PdfWriter()
    writer.add_blank_page(10, 10)
    if password:
        writer.encrypt(password)
    writer.write(file := io.BytesIO())
    return file.getvalue()


PNG = Media("image/png", b"\x89PNG\r\n\x1a\n...")
PDF = Media("application/pdf", pdf())


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "scans"
    (folder / "sub").mkdir(parents=True)
    (folder / "a.jpg").write_bytes(PNG.data)
    (folder / "Smith, John.pdf").write_bytes(PDF.data)
    (folder / "sub/b.pdf").write_bytes(PDF.data)
    (folder / "text.png").write_text("not an image")
    (tmp_path / "private.pdf").write_bytes(PDF.data)
    (folder / "link.pdf").symlink_to(tmp_path / "private.pdf")
    os.mkfifo(folder / "pipe.pdf")
    (folder / "torn.pdf").write_bytes(PDF.data[:100])
    (folder / "locked.pdf").write_bytes(pdf("secret"))
    with (folder / "large.png").open("wb") as file:
        file.write(PNG.data)
        file.truncate(11_000_000)
    return folder


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (None, []),
        (" ", []),
        (" a.jpg ", [PNG]),
        ("Smith, John.pdf", [PDF]),
        ("a.jpg, sub\\b.pdf", [PNG, PDF]),
        ("a.jpg; Smith, John.pdf;", [PNG, PDF]),
        ("a.jpg\r\nsub/b.pdf", [PNG, PDF]),
        ('["a.jpg", "sub/b.pdf"]', [PNG, PDF]),
        (["a.jpg", "sub/../sub/b.pdf"], [PNG, PDF]),
    ],
)
def test_a_cell_names_files_whose_content_gives_their_type(folder, cell, expected):
    assert load_attachments(folder, cell) == expected


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("../private.pdf", "is outside"),
        ("link.pdf", "is outside"),
        ("missing.pdf", "is not a file"),
        ("sub", "is not a file"),
        ("pipe.pdf", "is not a file"),
        ("a\0.pdf", "cannot be read"),
        ("text.png", "is not a PNG"),
        ("torn.pdf", "'torn.pdf' is a damaged PDF"),
        ("locked.pdf", "'locked.pdf' has a password"),
        ("large.png; large.png", "limit of 20 MB"),
        (["a.jpg"] * 101, "at most 100 files"),
        (42, "are file names"),
    ],
)
def test_anything_else_is_refused(folder, cell, message):
    with pytest.raises(InputError, match=message):
        load_attachments(folder, cell)


def test_an_absolute_path_must_be_inside_the_folder(folder):
    assert load_attachments(folder, str(folder / "a.jpg")) == [PNG]
    with pytest.raises(InputError, match="is outside"):
        load_attachments(folder, str(folder.parent / "private.pdf"))
