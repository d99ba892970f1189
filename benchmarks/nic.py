"""NIC on processes, on threads and fused: runs recipes/nic_paper.py, and its guard_runtimes.py."""

import sys

from support import KEPT, ROOT, TINY, data_source

sys.path.append(str(ROOT))

from recipes import nic_paper

OUT = KEPT / "nic-paper"
if TINY:
    nic_paper.NETWORKS = {"carlini": (1 / 16, 0.05)}
    nic_paper.FITTED, nic_paper.COMPARED, nic_paper.HELD_OUT = 200, 100, 200
    nic_paper.SCORED, nic_paper.ATTACKED = 100, 20

if __name__ == "__main__":
    sys.argv += ["--data", str(data_source("cifar10")), "--out", str(OUT)]
    nic_paper.main()
