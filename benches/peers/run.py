"""Times a peer on the workloads of `latens-benches`, by the same method.

Usage: run.py PEER [WORKLOAD...]
"""

import statistics
import sys
import time

from libraries import PEERS, Peer
from workloads import WORKLOADS, Case

WARM_UPS, RUNS = 2, 5


def timed(peer: Peer, case: Case, calls: int) -> float:
    """The seconds for one call, out of `calls` of them and a final wait."""
    start = time.perf_counter()
    for _ in range(calls):
        result = case.call()
    peer.wait(result)
    return (time.perf_counter() - start) / calls


def main(name: str, wanted: list[str]) -> None:
    peer = PEERS[name]()
    for workload, prepare in WORKLOADS.items():
        case = prepare(peer) if not wanted or workload in wanted else None
        if case is None:
            continue
        first, runs = timed(peer, case, 1), 1 if case.is_slow else WARM_UPS + RUNS
        times = [timed(peer, case, case.calls if peer.on_gpu else 1) for _ in range(runs)]
        median = statistics.median(times[-RUNS:]) * case.scale
        print(f"{name:8} {workload:16} {median:10.3f} {case.unit:8} first call {first * 1e3:7.1f} ms", flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in PEERS:
        sys.exit(f"{__doc__}\nThe peers are: {', '.join(PEERS)}")
    main(sys.argv[1], sys.argv[2:])
