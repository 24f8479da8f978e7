"""The `data download` command. Every call passes a loopback HTTP server as `--mirror`."""

import hashlib
import io
import shutil
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from detectors.data import download
from tests.detectors.data.dataset_writers import (
    TRAIN,
    VAL,
    get_annotations,
    open_dataset_at,
    write_coco,
    write_voc,
)


@pytest.fixture
def mirror_server(monkeypatch, cli, tmp_path):
    """An HTTP mirror: `serve` registers a dataset's archives and `get` runs the command."""
    state = SimpleNamespace(files={}, requests=[], byte_limit=None, out=tmp_path / "out")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            start = int(self.headers.get("Range", "bytes=0-")[6:-1])
            state.requests.append((self.path, start))
            if self.path[1:] not in state.files:
                self.send_error(404)
                return
            content = state.files[self.path[1:]][start:]
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[: state.byte_limit])

        def log_message(self, *_):
            pass

    def serve_archives(name, *contents):
        """Serve `contents` as the archives of dataset `name`, and expect their checksums."""
        source, archives = download.DOWNLOADS[name], []
        for archive, content in zip(source.archives, contents, strict=True):
            state.files[Path(archive.url).name] = content
            archives.append(archive._replace(md5=archive.md5 and hashlib.md5(content).hexdigest()))
        monkeypatch.setitem(download.DOWNLOADS, name, source._replace(archives=archives))

    monkeypatch.setenv("no_proxy", "*")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        mirror = f"http://127.0.0.1:{server.server_port}"
        state.serve = serve_archives
        state.get = lambda name: cli(
            "data", "download", name, "--out", state.out, "--mirror", mirror
        )
        yield state
        server.shutdown()


def make_archive(directory, archive_format, subdirectory="."):
    """Return the bytes of an archive of `subdirectory` of `directory`."""
    return Path(
        shutil.make_archive(str(directory), archive_format, directory, subdirectory)
    ).read_bytes()


def make_voc_tar(directory, year, **splits):
    """Return the bytes of a VOCdevkit tar archive with `splits`."""
    write_voc(directory / f"VOCdevkit/VOC{year}", **splits)
    return make_archive(directory, "tar")


def test_download_merges_voc_years_into_one_devkit(mirror_server, tmp_path):
    trainval, test = (
        make_voc_tar(tmp_path / "a", 2007, trainval=TRAIN),
        make_voc_tar(tmp_path / "b", 2007, test=VAL),
    )
    mirror_server.serve("voc2007", trainval, test)
    mirror_server.serve("voc2012", make_voc_tar(tmp_path / "c", 2012, trainval={"z": []}))
    assert [mirror_server.get(name).returncode for name in ("VOC2007", "voc2012", "voc2007")] == [
        0,
        0,
        0,
    ]
    dataset = open_dataset_at(mirror_server.out / "VOCdevkit")
    assert (get_annotations(dataset.train), get_annotations(dataset.eval)) == (
        {**TRAIN, "z": []},
        VAL,
    )
    assert len(mirror_server.requests) == 3 and not list(mirror_server.out.rglob("*.tar"))


def test_download_extracts_all_coco_archives(mirror_server, tmp_path):
    root = write_coco(tmp_path / "coco")
    mirror_server.serve(
        "coco2017",
        *(
            make_archive(root, "zip", subdirectory)
            for subdirectory in ("annotations", "val2017", "train2017")
        ),
    )
    assert "train2017.zip" in mirror_server.get("coco2017").stderr
    assert get_annotations(open_dataset_at(mirror_server.out / "coco").eval) == VAL


def test_download_does_not_overwrite_existing_files(mirror_server, tmp_path):
    write_voc(tmp_path / "archive/BCCD_Dataset-d272fb/BCCD")
    mirror_server.serve("bccd", make_archive(tmp_path / "archive", "zip"))
    write_voc(mirror_server.out / "BCCD", train={"a": TRAIN["b"]})
    assert mirror_server.get("bccd").returncode == 0
    dataset = open_dataset_at(mirror_server.out / "BCCD")
    assert (get_annotations(dataset.train), get_annotations(dataset.eval)) == (
        {"a": TRAIN["b"]},
        VAL,
    )


def test_download_resumes_after_interrupted_connection(mirror_server, tmp_path):
    mirror_server.serve("voc2012", make_voc_tar(tmp_path / "a", 2012))
    mirror_server.byte_limit = 5000
    assert "again to resume" in mirror_server.get("voc2012").stderr
    mirror_server.byte_limit = None
    assert mirror_server.get("voc2012").returncode == 0
    assert [start for _, start in mirror_server.requests] == [0, 5000]
    assert get_annotations(open_dataset_at(mirror_server.out).train) == TRAIN


def test_download_extracts_nothing_on_checksum_mismatch(mirror_server, tmp_path):
    mirror_server.files["VOCtrainval_11-May-2012.tar"] = make_voc_tar(tmp_path / "a", 2012)
    result = mirror_server.get("voc2012")
    assert result.returncode == 2 and "6cd6e144f989b92b3379bac3b3de84fd" in result.stderr
    assert not list(mirror_server.out.rglob("*.tar")) + list(mirror_server.out.rglob("*.xml"))


@pytest.mark.parametrize(
    ("name", "entry_type"),
    [("../../../escaped", tarfile.REGTYPE), ("VOCdevkit/escaped", tarfile.SYMTYPE)],
)
def test_download_rejects_unsafe_archive_entries(mirror_server, tmp_path, name, entry_type):
    content, member = io.BytesIO(), tarfile.TarInfo(name)
    member.type, member.linkname = entry_type, str(tmp_path)
    with tarfile.open(fileobj=content, mode="w") as tar:
        tar.addfile(member)
    mirror_server.serve("voc2012", content.getvalue())
    result = mirror_server.get("voc2012")
    assert result.returncode == 2 and "unsafe entry" in result.stderr
    assert not list(tmp_path.rglob("escaped"))


def test_download_rejects_archive_over_extracted_size_limit(mirror_server, tmp_path, monkeypatch):
    (write_voc(tmp_path / "archive/top/BCCD") / "zeros").write_bytes(bytes(200_000))
    mirror_server.serve("bccd", make_archive(tmp_path / "archive", "zip"))
    monkeypatch.setattr(download, "MAX_BYTES", 100_000)
    assert "unpacks to over the limit of 100,000 bytes" in mirror_server.get("bccd").stderr


def test_download_explains_manual_unknown_and_missing_datasets(mirror_server):
    assert "M_attr" in mirror_server.get("UAVDT").stdout
    assert "did you mean 'coco2017'" in mirror_server.get("coco").stderr
    assert not mirror_server.requests
    result = mirror_server.get("bccd")
    assert result.returncode == 2 and "404" in result.stderr
