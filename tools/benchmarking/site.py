"""Builds asv's site from the history."""

from __future__ import annotations

import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from benchmarking.trees import ROOT, BuildError

HTML = ROOT / ".asv" / "html"
_PACKAGES = {  # the packages that hold what asv's page links to, and how those paths start
    "jquery@3.3.1": "dist",
    "flot@0.8.3": "jquery.flot",
    "flot-orderbars@1.0.0": "js",
    "stupid-table-plugin@1.1.3": "stupidtable",
    "blueimp-md5@2.19.0": "js",
    "bootstrap@3.1.1": "dist",
}
_LINK = re.compile(r'(src|href)="https://[^"]*/([^"/]+)" integrity="[^"]*" crossorigin="anonymous"')


def publish(results: Path) -> int:
    if not (results / "benchmarks.json").exists():
        raise BuildError("there are no results to show; `make bench` records some")
    if status := subprocess.call([sys.executable, "-m", "asv", "publish", "--no-pull"], cwd=ROOT):
        return status
    if not _bundle_scripts(HTML):
        print("npm could not supply the page's scripts, so the browser will fetch them from the internet.")
    print("The site is in .asv/html. To see it: python -m http.server --bind 127.0.0.1 --directory .asv/html")
    return 0


def _bundle_scripts(html: Path) -> bool:
    """Put copies of the page's libraries beside it, so that it opens where there is only a package mirror."""
    vendor = html / "vendor"
    vendor.mkdir(exist_ok=True)
    command = ["npm", "pack", "--silent", "--ignore-scripts", "--prefer-offline", "--fetch-retries=0", *_PACKAGES]
    if not shutil.which("npm") or subprocess.call(command, cwd=vendor, stdout=subprocess.DEVNULL):
        return False
    for package, folder in _PACKAGES.items():
        archive = vendor / f"{package.replace('@', '-')}.tgz"
        with tarfile.open(archive) as files:
            wanted = [member for member in files if member.name.startswith(f"package/{folder}")]
            files.extractall(vendor / package.partition("@")[0], wanted, filter="data")
        archive.unlink()
    page = html / "index.html"
    page.write_text(with_local_links(page.read_text(encoding="utf-8"), html), encoding="utf-8")
    return True


def with_local_links(page: str, html: Path) -> str:
    """A library that has no copy keeps its link."""

    def plain(name: str) -> str:
        return re.sub(r"-[\d.]+(?=\.)|\.min", "", name)

    paths = sorted((html / "vendor").rglob("*.*"), key=lambda path: (-len(path.parts), path.name))
    copies = {plain(path.name): path.relative_to(html).as_posix() for path in paths}  # the shallowest wins
    return _LINK.sub(
        lambda link: f'{link[1]}="{copies[name]}"' if (name := plain(link[2])) in copies else link[0], page
    )
