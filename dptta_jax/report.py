"""Turns workdirs, finished or not, into tables (Markdown, CSV, LaTeX), plots and one HTML page.

python -m dptta_jax.report runs/eps
"""

from dptta_jax.cli import flags, process
from dptta_jax.reporting.page import write_report


def main(words: list[str]) -> None:
    parser = flags.Parser("report", __doc__)
    parser.add_argument("workdirs", nargs="+", metavar="WORKDIR", help="of a run or a sweep; a folder or gs:// path")
    parser.add_argument("--out", help="the folder to write to (default: report/ in the first workdir)")
    given = parser.parse_args(words)
    print(write_report(given.workdirs, given.out))


if __name__ == "__main__":
    process.run_command(main)
