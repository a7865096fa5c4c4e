"""The code in the README and in docs/ runs, their links lead somewhere, and the demo learns."""

import re
import subprocess
import sys

import pytest

from examples import ratings
from examples.local_server import LocalShards
from hotrows_server.dense._onnx import OPS
from support import ROOT, data_file, need_gpu

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
OTHER_PAGES = [
    ROOT / "CHANGELOG.md",
    ROOT / "CONTRIBUTING.md",
    *sorted(ROOT.glob("benchmarks/*.md")),
]


def run(*arguments):
    done = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, timeout=240, cwd=ROOT
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def code_of(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def prose_of(path):
    return re.sub(r"```.*?```", "", path.read_text(), flags=re.DOTALL)


def anchors_of(path):
    headings = re.findall(r"^#+ (.*)", prose_of(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES + OTHER_PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_pages_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    assert not broken


def test_the_readme_links_to_every_page():
    readme, *manual = PAGES
    assert [page.name for page in manual if f"(docs/{page.name})" not in prose_of(readme)] == []


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/models.md",
        "docs/search.md",
        "docs/sdk.md",
        "docs/tables.md",
        "docs/compute.md",
        "docs/loading.md",
    ],
)
def test_a_pages_code_prints_what_it_says(server, page):
    code = "\n".join(block for block in code_of(page) if "cupy" not in block)
    promised = re.findall(r"print\(.*\)  # (.*)", code)
    assert promised and "localhost:50051" in code
    assert run("-c", code.replace("localhost:50051", server.address)).splitlines() == promised


def test_the_scaling_page_prints_what_it_says(device):
    code = "\n".join(code_of("docs/scaling.md"))
    with LocalShards(3, "--device", device) as shards:
        for index, address in enumerate(shards.address):
            code = code.replace(f"localhost:1506{index}", address)
        assert run("-c", code).splitlines() == re.findall(r"print\(.*\)  # (.*)", code)


def test_the_gpu_example():
    need_gpu()
    (code,) = (block for block in code_of("docs/sdk.md") if "cupy" in block)
    assert run("-c", code).splitlines() == re.findall(r"print\(.*\)  # (.*)", code)


def test_the_dense_page_prints_what_it_says(device):
    blocks = [
        block for block in code_of("docs/dense.md") if device == "cuda" or "cupy" not in block
    ]
    code = "\n".join(blocks).replace('device="auto"', f"device={device!r}")
    assert run("-c", code).splitlines() == re.findall(r"print\(.*\)  # (.*)", code)


def test_the_compute_page_lists_the_ops():
    table = (ROOT / "docs/compute.md").read_text().partition("## Ops")[2].partition("\n\n- ")[0]
    assert set(re.findall(r"`([A-Z]\w+)`", table)) == set(OPS)


def test_two_towers_learn_without_torch(device):
    barred = "import sys; sys.modules['torch'] = None; from examples.two_towers import *; main()"
    *_, ours, guessing = map(float, re.findall(r"\d\.\d{3}", run("-c", barred, "--device", device)))
    assert ours < 0.6 * guessing


@pytest.mark.parametrize("real", [False, True])
def test_the_demo_learns(real):
    output = run("-m", "examples.demo", *([data_file("movielens/ratings.csv")] if real else []))
    ours, guessing = map(
        float, re.search(r"RMSE\): (\S+) .*would give (\S+)", output, re.DOTALL).groups()
    )
    assert ours < 0.87 * guessing
    films = re.findall(r"^  \d\.\d  (.*)", output, re.MULTILINE)
    assert len(films) == 10
    assert all(re.search(r"\(\d{4}\)" if real else r"no\. \d+", film) for film in films)
    assert re.search(r"p50 \d+, p99 \d+", output)


CLEAN = "userId,movieId,rating,timestamp\n" + "".join(
    f"{i % 3},{50 - i},{i % 5}.5,9\n" for i in range(12)
)


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", ";").replace(".", ",").encode(),
        ("Ratings, 2026\n\n" + CLEAN + ",,,\n\n").encode(),
    ],
    ids=["bom-crlf", "utf16-tabs", "semicolons", "title-and-blanks"],
)
def test_ratings_as_people_save_them(tmp_path, data):
    (tmp_path / "r.csv").write_bytes(data)
    read = ratings.read(tmp_path / "r.csv")
    assert read.users.tolist() == [i % 3 for i in range(12)]
    assert read.items.tolist() == list(range(11, -1, -1))
    assert read.stars.tolist() == [i % 5 + 0.5 for i in range(12)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "1,x,3,9\n", "line 14: movieId 'x'"),
        (CLEAN + "1,2,nan,9\n", "line 14: rating 'nan'"),
        (CLEAN + "1,2,3,5,9\n", "line 14: 5 fields, not 4"),
        ("1::2::3::4\n", "no header"),
        ("userId,movieId,rating\n", "has 0 ratings"),
    ],
    ids=range(5),
)
def test_bad_ratings_are_named(tmp_path, text, message):
    (tmp_path / "r.csv").write_text(text)
    with pytest.raises(ratings.BadFile, match=message):
        ratings.read(tmp_path / "r.csv")
