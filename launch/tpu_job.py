"""Runs a command on every worker of a slice, apart from the SSH connection, and polls until it ends.

A connection that drops then harms nothing: gcloud, or the next poll, sends the same script again, and that starts the
command only if this launch has not yet done so.
"""

import hashlib
import re
import shlex
import sys
import uuid

from common import say
from tpu_slice import Slice

_FOLDER = "dptta-job"  # in each worker's home
_STATE = re.compile(r"^dptta-job-state=(\w+)\n?", re.MULTILINE)
_MOST_SILENT_POLLS = 60  # of a slice that the cloud calls active
_GRACE_POLLS = 10  # for the other workers to save and end, once one has failed
# The detached shell inherits the lock, so the lock is free exactly when the command is not running.
_POLL = """
mkdir -p {folder} && cd {folder} && exec 9>lock || exit;
state=running;
if ! flock -n 9; then grep -qsx {job} job || {{ echo dptta-job-state=busy; exit; }};
elif grep -qsx {launch} launch; then state=$(grep -s . exit || echo lost);
else rm -f exit; : >log; echo 0 >shown; echo {job} >job; setsid bash -c {detached} >>log 2>&1 </dev/null & fi;
echo {launch} >launch;
lines=$(wc -l <log); head -n "$lines" log | tail -n "+$(($(cat shown) + 1))"; echo "$lines" >shown;
echo "dptta-job-state=$state"
"""
_CLEAN_UP = f"""
cd {_FOLDER} || exit;
flock -n lock true || kill -KILL -- "-$(cat pid)";
grep -qsx 0 exit || tail -n 20 log
"""


def run_detached(pod: Slice, command: str) -> int:
    """Its exit code, or 1 if the workers were lost. A command that is running already is joined."""
    detached = f"echo $$ >pid; (cd .. && exec bash -c {shlex.quote(command)}) 9>&-; echo $? >exit"
    names = {"job": hashlib.sha256(command.encode()).hexdigest()[:16], "launch": uuid.uuid4().hex}
    script = _one_line(_POLL).format(folder=_FOLDER, detached=shlex.quote(detached), **names)
    say(f"On every worker: {command}")
    if pod.flags.dry_run:
        pod.on_all_workers("ssh", pod.flags.name, f"--command={script}")
        return 0
    silent, grace = 0, _GRACE_POLLS
    while True:
        answered, output = pod.poll(script)
        if log := _STATE.sub("", output).strip():
            say(log)
        states = set(_STATE.findall(output))
        if "busy" in states:
            sys.exit(f"Error: another command is still running on {pod.flags.name}. Wait for it, or delete the slice.")
        if answered and states == {"0"}:
            return 0
        if failed := states - {"0", "running"}:
            grace -= 1
            if not grace or (answered and "running" not in states):
                say("It failed. The log of each worker that failed ends:", sys.stderr)
                say(pod.poll(_one_line(_CLEAN_UP))[1], sys.stderr)
                return min((int(state) for state in failed if state.isdecimal()), key=lambda n: n != 2, default=1)
        if answered and states:
            silent = 0
        elif (is_alive := pod.is_alive()) is not None:  # otherwise our own network is down, and the job goes on
            silent += 1
            if not is_alive or silent == _MOST_SILENT_POLLS:
                say(f"The workers of {pod.flags.name} no longer answer.", sys.stderr)
                return 1
        pod.wait()


def _one_line(script: str) -> str:
    return " ".join(script.split())
