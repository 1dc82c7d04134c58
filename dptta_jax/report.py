"""Turns workdirs, finished or not, into tables (Markdown, CSV, LaTeX), plots and one HTML page.

python -m dptta_jax.report runs/eps
"""

from dptta_jax.cli import flags, process
from dptta_jax.experiment.workdir import Workdir
from dptta_jax.reporting.collect import read_workdirs
from dptta_jax.reporting.page import report_files


def main(words: list[str]) -> None:
    parser = flags.Parser("report", __doc__)
    parser.add_argument("workdirs", nargs="+", metavar="WORKDIR", help="of a run or a sweep; a folder or gs:// path")
    parser.add_argument("--out", help="where to write (default: report/ in the first workdir, which is replaced)")
    given = parser.parse_args(words)
    files, text = report_files(*read_workdirs(given.workdirs))
    if not given.out:
        Workdir(given.workdirs[0]).remove("report")  # an earlier report may have had other protocols
    out = Workdir(given.out or f"{given.workdirs[0].rstrip('/')}/report")
    for name, content in files.items():
        with out.writing(name) as path:
            path.write_bytes(content)
    print(f"{text}\n\nThe page is {out.location}/index.html")


if __name__ == "__main__":
    process.run_command(main)
