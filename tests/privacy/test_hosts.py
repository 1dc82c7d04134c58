"""Two real processes on 127.0.0.1, with cluster detection off."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests import helpers


def test_rule_3_hosts_that_share_a_program_add_one_noise_and_others_their_own():
    command = [sys.executable, Path(__file__).with_name("two_hosts.py"), f"127.0.0.1:{helpers.free_port()}"]
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    environment = os.environ | settings | {"PYTHONPATH": str(helpers.ROOT)}
    hosts = [subprocess.Popen([*command, own], env=environment, stdout=subprocess.PIPE) for own in "01"]
    try:
        printed = [host.communicate(timeout=200)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [0, 0]
    first, second = (json.loads(text.splitlines()[-1]) for text in printed)
    assert [name for name in first if first[name] != second[name]] == ["apart"]
    assert len(first) == len({tuple(noise) for noise in first.values()}) == 11
